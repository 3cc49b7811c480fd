"""Draw the Transcribe tab's example in assets/examples. Every name and figure in it is invented."""

from pathlib import Path

import pymupdf

FOLDER = Path(__file__).resolve().parent.parent / "assets" / "examples"
WIDTH, HEIGHT, MARGIN = 520, 460, 48
ROWS = [
    ("Route", "Crossings", "Passengers", "On time"),
    ("North Quay", "1,240", "86,300", "94%"),
    ("Gull Island", "980", "51,750", "89%"),
    ("Old Light", "415", "12,080", "97%"),
]
SUMMARY = (
    "The three routes carried 150,130 passengers between April and October, which is eight per"
    " cent more than last year. Fog closed the harbour on six mornings."
)
OUTLOOK = "Gull Island was late most often, because its pier can be used only near high tide."
REPAIRS = (
    "The slipway at North Quay was rebuilt in November at a cost of 48,500 pounds. The work took"
    " nineteen days, and a hired boat kept the route open."
)
PLANS = (
    "A second ferry joins the Gull Island route in May. Fares stay as they are for another year."
)


def write(page: pymupdf.Page, top: float, heading: str, size: int, text: str) -> None:
    page.insert_text((MARGIN, top), heading, fontsize=size, fontname="hebo")
    paragraph(page, top + 14, text)


def paragraph(page: pymupdf.Page, top: float, text: str) -> None:
    page.insert_textbox((MARGIN, top, WIDTH - MARGIN, top + 70), text, fontsize=12, lineheight=1.4)


def table(page: pymupdf.Page, top: float) -> None:
    width, height = (WIDTH - 2 * MARGIN) / len(ROWS[0]), 26
    for row, cells in enumerate(ROWS):
        for column, cell in enumerate(cells):
            x, y = MARGIN + column * width, top + row * height
            fill = None if row else (0.88, 0.91, 0.98)
            page.draw_rect((x, y, x + width, y + height), color=(0.4,) * 3, fill=fill, width=0.6)
            page.insert_text((x + 8, y + 17), cell, fontsize=11, fontname="helv" if row else "hebo")


def main() -> None:
    with pymupdf.open() as document, pymupdf.open() as paper:
        page = document.new_page(width=WIDTH, height=HEIGHT)
        write(page, 80, "Harbour ferry report", 24, SUMMARY)
        page.insert_text((MARGIN, 190), "Traffic by route", fontsize=16, fontname="hebo")
        table(page, 206)
        paragraph(page, 330, OUTLOOK)
        page.get_pixmap(dpi=62, clip=(20, 20, WIDTH - 20, 328)).save(
            FOLDER / "ferries-thumbnail.png"
        )

        # The second page is a scan, with no text layer.
        sheet = paper.new_page(width=WIDTH, height=HEIGHT)
        write(sheet, 80, "Repairs", 16, REPAIRS)
        write(sheet, 190, "Next season", 16, PLANS)
        scan = document.new_page(width=WIDTH, height=HEIGHT)
        scan.insert_image(scan.rect, pixmap=sheet.get_pixmap(dpi=150, colorspace=pymupdf.csGRAY))
        document.save(FOLDER / "ferries.pdf", deflate=True, no_new_id=True)


if __name__ == "__main__":
    main()
