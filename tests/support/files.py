"""Makers of test inputs: pictures, PDFs and videos that show a given text."""

import io
import textwrap
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

FRAMES_PER_SECOND = 10


def text_picture(text, size=(640, 480)):
    """Black text on white, centred and as large as fits."""
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    wrapped = "\n".join(textwrap.fill(line, 24) for line in text.splitlines())
    for font_size in range(max(min(size) // 4, 8), 7, -2):
        font = ImageFont.load_default(font_size)
        _, _, width, height = draw.multiline_textbbox((0, 0), wrapped, font=font)
        if width <= 0.9 * size[0] and height <= 0.9 * size[1]:
            break
    centre = (size[0] / 2, size[1] / 2)
    draw.multiline_text(centre, wrapped, fill="black", font=font, anchor="mm", align="center")
    return image


def write_pdf(path, page_texts, *, password=None, as_pictures=False):
    """One Letter page for each (Latin-1) text. `as_pictures` leaves no text layer, like a scan."""
    import pymupdf

    with pymupdf.open() as document:
        for text in page_texts:
            page = document.new_page(width=612, height=792)
            if as_pictures:
                png = io.BytesIO()
                text_picture(text, (918, 1188)).save(png, "PNG")
                page.insert_image(page.rect, stream=png.getvalue())
            elif text:
                _fill_page(page, text)
        encryption = pymupdf.PDF_ENCRYPT_AES_256 if password else pymupdf.PDF_ENCRYPT_NONE
        document.save(path, encryption=encryption, user_pw=password, deflate=True)
    return Path(path)


def _fill_page(page, text):
    for font_size in (48, 32, 20, 12, 8, 4):
        room_left = page.insert_textbox((54, 72, 558, 738), text, fontsize=font_size)
        if room_left >= 0:
            return
    raise ValueError("too much text for one page")


def write_video(path, texts, *, seconds_each=1, rotation=0):
    """A 640×480 video that shows each text in turn, as MP4, MOV or WebM by the path's suffix.

    With `rotation` the frames are stored turned, as a phone stores them, and a player turns them
    upright by that many degrees anticlockwise.
    """
    import av

    if Path(path).suffix == ".webm":
        codec, options = "libvpx", {"deadline": "realtime"}
    else:
        codec, options = "libx264", {"preset": "ultrafast"}
    pictures = [text_picture(text).rotate(-rotation, expand=True) for text in texts]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=FRAMES_PER_SECOND, options=options)
        stream.width, stream.height = pictures[0].size
        stream.gop_size = FRAMES_PER_SECOND
        if rotation:
            stream.set_display_rotation(rotation)
        for picture in pictures:
            for _ in range(max(1, round(seconds_each * FRAMES_PER_SECOND))):
                container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    return Path(path)
