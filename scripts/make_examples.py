"""Draw the example files in assets/examples. Every name and figure in them is invented."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path

import av
import pymupdf
from PIL import Image, ImageDraw, ImageFont

FOLDER = Path(__file__).resolve().parent.parent / "assets" / "examples"
INK, FAINT, INDIGO = "#1e293b", "#cbd5e1", "#4f46e5"


def write(
    draw: ImageDraw.ImageDraw, at: tuple[float, float], text: str, size: int, **style
) -> None:
    style = {"fill": INK, "anchor": "mm", **style}
    draw.text(at, text, font=ImageFont.load_default(size), **style)


def bar_chart(title: str, values: dict[str, int], colour: str = INDIGO) -> Image.Image:
    image = Image.new("RGB", (900, 600), "white")
    draw = ImageDraw.Draw(image)
    write(draw, (450, 50), title, 36)
    slot, floor = 780 / len(values), 520
    for index, (label, value) in enumerate(values.items()):
        middle, top = 60 + slot * (index + 0.5), floor - 370 * value / max(values.values())
        draw.rectangle((middle - slot * 0.32, top, middle + slot * 0.32, floor), fill=colour)
        write(draw, (middle, top - 24), str(value), 30)
        write(draw, (middle, floor + 32), label, 28)
    draw.line((60, floor, 840, floor), fill=FAINT, width=3)
    return image


def receipt() -> Image.Image:
    image = Image.new("RGB", (900, 600), "#e2e8f0")
    draw = ImageDraw.Draw(image)
    draw.rectangle((200, 30, 700, 570), fill="white")
    write(draw, (450, 90), "HARBOUR CAFE", 42)
    write(draw, (450, 140), "Table 7", 26)
    rows = [("Tomato soup", "$6.50"), ("Cheese toastie", "$8.25"), ("Flat white", "$4.00")]
    for index, (item, price) in enumerate([*rows, ("TOTAL", "$18.75")]):
        height = 220 + index * 60 + (50 if item == "TOTAL" else 0)
        write(draw, (240, height), item, 32, anchor="lm")
        write(draw, (660, height), price, 32, anchor="rm")
    draw.line((240, 395, 660, 395), fill=INK, width=2)
    write(draw, (450, 530), "Thank you", 24)
    return image


def report(path: Path, thumbnail: Path) -> None:
    pages = {
        "Orchard report": ["The season began with a late frost.", "Picking ran for nine weeks."],
        "Harvest": ["We picked 184 tonnes of apples.", "Most went to local shops."],
    }
    with pymupdf.open() as document:
        for heading, lines in pages.items():
            page = document.new_page(width=600, height=400)
            page.draw_rect((0, 0, 600, 130), color=None, fill=(0.09, 0.4, 0.2))
            page.insert_text((50, 85), heading, fontsize=38, fontname="hebo", color=(1, 1, 1))
            page.insert_text((50, 210), lines, fontsize=24, lineheight=1.8)
        document.save(path, deflate=True, no_new_id=True)
        document[0].get_pixmap(dpi=54).save(thumbnail)


def departure_board(path: Path, thumbnail: Path) -> None:
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", rate=10, width=720, height=480, pix_fmt="yuv420p")
        for tick in range(30):
            image = Image.new("RGB", (720, 480), "#0f172a")
            draw = ImageDraw.Draw(image)
            write(draw, (360, 90), "Flight to Lisbon", 54, fill="white")
            write(draw, (360, 250), "Gate 27", 120, fill="#fbbf24")
            draw.rectangle((60, 400, 80 + tick * 20, 416), fill="#38bdf8")
            video.mux(stream.encode(av.VideoFrame.from_image(image)))
        video.mux(stream.encode())
    image.resize((450, 300), Image.Resampling.LANCZOS).save(thumbnail)


@dataclass(frozen=True)
class Invoice:
    vendor: str
    street: str
    number: str
    date: str
    items: list[tuple[str, int, float]]  # what, how many, and the price of one
    colour: tuple[float, float, float]
    is_banded: bool = True
    words: tuple[str, ...] = ("Invoice no.", "Date", "Description", "Qty", "Amount", "Total due")
    currency: str = "$"

    def money(self, amount: float) -> str:
        text = f"{amount:,.2f}"
        return text.translate(str.maketrans(",.", ".,")) if self.currency == "EUR " else text

    def draw(self, page: pymupdf.Page) -> None:
        def put(x: float, y: float, text: str, size: int = 12, right: bool = False, **style):
            style = {"fontname": "helv", "fontsize": size, "color": (0.1, 0.15, 0.2), **style}
            width = pymupdf.get_text_length(text, style["fontname"], size)
            page.insert_text((x - width * right, y), text, **style)

        number, date, what, count, amount, total = self.words
        if self.is_banded:
            page.draw_rect((0, 0, 420, 92), color=None, fill=self.colour)
        ink = (1, 1, 1) if self.is_banded else self.colour
        put(32, 48, self.vendor, 21, fontname="hebo", color=ink)
        put(32, 70, self.street, 11, color=ink)
        put(32, 128, "Quayside Hostel, 9 Anchor Lane", 11)
        put(388, 128, f"{number} {self.number}", right=True)
        put(388, 148, f"{date}: {self.date}", right=True)
        rows = [(name, str(n), self.money(n * price)) for name, n, price in self.items]
        for index, cells in enumerate([(what, count, amount), *rows]):
            height, font = 205 + 28 * index, "helv" if index else "hebo"
            for x, cell in zip((32, 290, 388), cells, strict=True):
                put(x, height, cell, right=x > 32, fontname=font)
            page.draw_line((32, height + 9), (388, height + 9), color=(0.8, 0.83, 0.88))
        due = self.money(sum(n * price for _, n, price in self.items))
        put(200, height + 40, total, 14, fontname="hebo")
        put(388, height + 40, self.currency + due, 14, right=True, fontname="hebo")
        put(32, 500, "Payable within 30 days." if self.currency == "$" else "Vielen Dank.", 10)


INVOICES = {
    "alder-timber.pdf": Invoice(
        "Alder Timber Ltd", "14 Sawmill Road, Eastwick", "AT-2041", "12 March 2025",
        [("Oak shelf", 6, 84.0), ("Pine bed slats", 40, 18.5), ("Delivery", 1, 45.0)],
        (0.09, 0.4, 0.2),
    ),
    "bluebell-laundry.jpg": Invoice(
        "Bluebell Laundry", "3 Canal Street, Eastwick", "7718", "04/03/2025",
        [("Sheets, washed", 120, 1.4), ("Towels, washed", 90, 0.85)],
        (0.15, 0.3, 0.7), is_banded=False,
    ),
    "corner-bakery.pdf": Invoice(
        "Corner Bakery", "61 Market Square, Eastwick", "CB-0356", "Apr 2, 2025",
        [("Rye loaf", 30, 3.2), ("Croissant", 80, 1.15), ("Seed roll", 60, 0.6)],
        (0.65, 0.33, 0.05), is_banded=False,
    ),
    "druckerei-falk.pdf": Invoice(
        "Druckerei Falk GmbH", "Lindenweg 8, Altstadt", "R-25-114", "9. April 2025",
        [("Stadtplan, gefaltet", 500, 1.9), ("Plakat A2", 20, 7.5)],
        (0.6, 0.1, 0.2), currency="EUR ",
        words=("Rechnung Nr.", "Datum", "Bezeichnung", "Menge", "Betrag", "Gesamt"),
    ),
    "ember-heating.jpg": Invoice(
        "Ember Heating Co.", "220 Foundry Way, Northgate", "EH-9902", "2025-04-17",
        [("Boiler service", 1, 180.0), ("Radiator valve", 4, 22.75)],
        (0.25, 0.27, 0.33),
    ),
}  # fmt: skip
LABELS = """file,vendor,number,date,total
alder-timber.pdf,Alder Timber Ltd,AT-2041,2025-03-12,1289.00
bluebell-laundry.jpg,,,,
corner-bakery.pdf,Corner Bakery,CB-0356,2025-04-02,224.00
druckerei-falk.pdf,,,,
ember-heating.jpg,,,,
"""


def invoices(path: Path, thumbnail: Path) -> None:
    """Those named .jpg are scans, a little askew."""
    with zipfile.ZipFile(path, "w") as archive:
        for index, (name, invoice) in enumerate(INVOICES.items()):
            with pymupdf.open() as document:
                invoice.draw(page := document.new_page(width=420, height=540))
                content = document.tobytes(deflate=True, no_new_id=True)
                picture = page.get_pixmap(dpi=130).pil_image()
            if name.endswith(".jpg"):
                scan = picture.convert("L").rotate(0.6, Image.Resampling.BICUBIC, fillcolor=255)
                scan.save(file := io.BytesIO(), "JPEG", quality=60)
                content = file.getvalue()
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
            if index == 0:
                top = picture.crop((0, 0, picture.width, picture.width * 2 // 3))
                top.resize((450, 300), Image.Resampling.LANCZOS).save(thumbnail, optimize=True)
        archive.writestr(zipfile.ZipInfo("dataset.csv"), LABELS)


def main() -> None:
    rentals = {"March": 120, "April": 185, "May": 240, "June": 310, "July": 275}
    bar_chart("Bicycle rentals by month", rentals).save(FOLDER / "rentals.png", optimize=True)
    shop = {"Apples": 30, "Pears": 12, "Plums": 45}
    bar_chart("Boxes sold", shop, "#0d9488").save(FOLDER / "fruit.png", optimize=True)
    receipt().save(FOLDER / "receipt.png", optimize=True)
    report(FOLDER / "orchard.pdf", FOLDER / "orchard-thumbnail.png")
    departure_board(FOLDER / "departures.mp4", FOLDER / "departures-thumbnail.png")
    invoices(FOLDER / "invoices.zip", FOLDER / "invoices-thumbnail.png")


if __name__ == "__main__":
    main()
