"""Draw the example files in assets/examples. Every name and figure in them is invented."""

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


def main() -> None:
    rentals = {"March": 120, "April": 185, "May": 240, "June": 310, "July": 275}
    bar_chart("Bicycle rentals by month", rentals).save(FOLDER / "rentals.png", optimize=True)
    shop = {"Apples": 30, "Pears": 12, "Plums": 45}
    bar_chart("Boxes sold", shop, "#0d9488").save(FOLDER / "fruit.png", optimize=True)
    receipt().save(FOLDER / "receipt.png", optimize=True)
    report(FOLDER / "orchard.pdf", FOLDER / "orchard-thumbnail.png")
    departure_board(FOLDER / "departures.mp4", FOLDER / "departures-thumbnail.png")


if __name__ == "__main__":
    main()
