"""Bar charts with the words that OCR would find on them."""

from PIL import Image, ImageDraw, ImageFont

from vlm_demo.documents.values import labelled_values
from vlm_demo.media.file import Word

RENTALS = {"March": [120], "April": [185], "May": [240], "June": [310], "July": [275]}
COLOURS = [(40, 118, 221), (190, 30, 30)]
_SIZE = 600, 400


def bar_chart(table=RENTALS, series=(), *, sideways=False, unprinted=()):
    """`table` has each label's values, one for each series. Returns the picture and its words."""
    picture, words = Image.new("RGB", _SIZE, "white"), []
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(12)

    def write(text, x, y, anchor="mm"):
        draw.text((x, y), text, "black", font, anchor)
        left = draw.textbbox((x, y), text, font, anchor)[0]
        for word in text.split():
            right = left + font.getlength(word)
            words.append(Word(word, (left / 600, (y - 8) / 400, right / 600, (y + 8) / 400)))
            left = right + 4

    write("Bike rentals in 2024", 300, 12)
    for tick in range(0, 400, 100):
        write(str(tick), *((100 + tick, 360) if sideways else (40, 350 - tick * 0.8, "rm")))
    for row, (label, values) in enumerate(table.items()):
        at = 60 + row * 60 if sideways else 110 + row * 100
        write(label, *((90, at, "rm") if sideways else (at, 360)))
        for index, value in enumerate(values):
            middle = at + (index - (len(values) - 1) / 2) * (22 if sideways else 36)
            end = 100 + value if sideways else 350 - value * 0.8
            box = (100, middle - 9, end, middle + 9)
            draw.rectangle(
                box if sideways else (middle - 14, end, middle + 14, 350), COLOURS[index]
            )
            if value not in unprinted:
                write(str(value), *((end + 5, middle, "lm") if sideways else (middle, end - 10)))
    for index, name in enumerate(series):
        draw.rectangle((200 + index * 120, 382, 212 + index * 120, 394), COLOURS[index])
        write(name, 217 + index * 120, 388, "lm")
    return picture, words


def chart_values(*arguments, **options):
    picture, words = bar_chart(*arguments, **options)
    return labelled_values(words, picture)
