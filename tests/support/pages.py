"""Makers of scanned pages, and of what a model says about them."""

from PIL import Image, ImageDraw, ImageFont

LETTER = (
    "The harbour office opens at seven.",
    "Tickets are sold beside the north gate.",
    "Bicycles travel free on every ferry.",
    "The last boat leaves before midnight.",
)
PROSE = "The harbour office answers letters in the order of their arrival. " * 6
SCRIPTS = {
    "Russian": ("Выручка компании выросла на двенадцать процентов.", "Счёт 4821 оплачен в марте"),
    "Korean": ("항구 사무소는 아침 일곱 시에 문을 엽니다.", "총 금액은 4821 원입니다"),
    "Arabic": ("يفتح مكتب الميناء عند الساعة السابعة", "المبلغ الإجمالي 4821 دينار فقط"),
    "Georgian": ("ნავსადგურის ოფისი დილის შვიდ საათზე იხსნება", "სულ გადასახდელია 4821 ლარი"),
}


def printed(lines, ink="black"):
    """A scan in any script, set with MuPDF's own fonts."""
    import pymupdf

    with pymupdf.open() as document:
        page = document.new_page(width=420, height=300)
        html = "".join(f"<p>{line}</p>" for line in lines)
        page.insert_htmlbox((40, 90, 400, 280), html, css=f"p {{font-size: 13px; color: {ink}}}")
        return page.get_pixmap(dpi=150).pil_image()


def scan(lines=LETTER, ink="black", paper="white", size=(640, 740)):
    image = Image.new("RGB", size, paper)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(26)
    for row, line in enumerate(lines):
        draw.text((60, 200 + 40 * row), line, fill=ink, font=font)
    return image


def reply(text, language="en", valid=True, correction=0):
    return (
        f"---\nprimary_language: {language}\nis_rotation_valid: {valid}\n"
        f"rotation_correction: {correction}\nis_table: False\nis_diagram: False\n---\n{text}"
    )


def with_formula(page):
    """y = (a + 12) / b, as a fraction."""
    pieces = [(222, 262, "y", "tiit"), (232, 262, "=", "tiro"), (247, 253, "a", "tiit")]
    pieces += [(254, 253, " + 12", "tiro"), (262, 272, "b", "tiit")]
    for x, y, text, font in pieces:
        page.insert_text((x, y), text, fontname=font, fontsize=14)
    page.draw_line((246, 258), (285, 258), width=0.6)


def with_table(page):
    rows = [("Pier", "Berths", "Fee"), ("North", "42", "< 180"), ("East", "37", "250")]
    for y, row in enumerate([*rows, ("South", "55", "215")]):
        for x, cell in enumerate(row):
            page.draw_rect((100 + 120 * x, 300 + 24 * y, 220 + 120 * x, 324 + 24 * y))
            page.insert_text((106 + 120 * x, 316 + 24 * y), cell)
