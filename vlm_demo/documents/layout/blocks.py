"""What passes between the app and the PDF worker that analyses a page."""

from dataclasses import dataclass

from vlm_demo.documents.words import Box


@dataclass(frozen=True)
class Layer:
    """A PDF page's text layer."""

    turn: int = 0  # degrees anticlockwise that make most of it upright, from the page as shown
    hidden: bool = False  # some earlier OCR of a scan
    boxes: tuple[Box, ...] = ()  # of its lines, in fractions of the upright page


@dataclass(frozen=True)
class ReadLine:
    text: str
    box: Box  # in fractions of the upright page


@dataclass(frozen=True)
class Block:
    kind: str  # PyMuPDF's class, such as "text", "table" or "section-header"; or "comment"
    box: Box  # in fractions of the upright page
    text: str  # Markdown, without a heading's marks
    level: int = 0  # of a heading
    is_running: bool = False  # a page number, or a header or footer that other pages repeat
