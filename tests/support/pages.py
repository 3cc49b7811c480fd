"""Makers of scanned pages, and of what a model says about them."""

from PIL import Image, ImageDraw, ImageFont

LETTER = (
    "The harbour office opens at seven.",
    "Tickets are sold beside the north gate.",
    "Bicycles travel free on every ferry.",
    "The last boat leaves before midnight.",
)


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
