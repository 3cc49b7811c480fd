"""A company's report, with a table of two years, for tests of passages and of checks."""

import pymupdf

PROSE = (
    "The company was founded in Lyon by Marthe Quill. It sells ladders to builders in"
    " eleven countries and repairs them free of charge."
)
ROWS = [
    ("Cash", "$ 1,874", "$ 2,936"),
    ("Inventories", "5,140", "5,965"),
    ("Total current assets", "8,802", "10,539"),
    ("Goodwill", "1,383", "1,384"),
    ("Total assets", "15,803", "17,504"),
]


def draw_table(page, rows, top=140, edges=(380, 500)):
    """Values are set flush right, as in accounts."""
    for index, (label, *values) in enumerate(rows):
        y = top + 14 * index
        page.insert_text((60, y), label, fontsize=10)
        for value, edge in zip(values, edges, strict=True):
            x = edge - pymupdf.get_text_length(value, fontsize=10)
            page.insert_text((x, y), value, fontsize=10)


def write_report(path, *, rotation=0, password=None):
    """Six pages: `PROSE` is on the second and `ROWS` on the fifth."""
    with pymupdf.open() as document:
        for number in range(1, 7):
            page = document.new_page(width=612, height=792)
            if number == 5:
                page.insert_text((60, 110), "Balance sheet", fontsize=12)
                draw_table(page, [("", "January 28,", "January 29,"), ("", "2023", "2022"), *ROWS])
                page.set_rotation(rotation)
            else:
                text = (
                    PROSE if number == 2 else "This leaf holds nothing but remarks on typography."
                )
                page.insert_textbox((60, 100, 400, 300), text, fontsize=10)
        encryption = pymupdf.PDF_ENCRYPT_AES_256 if password else pymupdf.PDF_ENCRYPT_NONE
        document.save(path, encryption=encryption, user_pw=password)
    return path
