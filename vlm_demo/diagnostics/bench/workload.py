"""What every side is asked: the same questions about the same pages, drawn here."""

import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from vlm_demo.core.options import Detail
from vlm_demo.core.settings import Settings

MODEL, MAX_TOKENS, RUNS = "smolvlm-500m", 64, 3  # what the targets are set for
DETAIL: Detail = "high"
USERS = 4
WARM_UP_TOKENS = 4

QUESTIONS = (
    "Transcribe this page.",
    "Which items cost the most, and how much are they?",
    "Summarise the page.",
)
BATCH_QUESTIONS = (
    "What kind of document is this?",
    "List the items that were ordered.",
    "How many lines mention copper?",
    "Describe the layout of the page.",
)

_SIZE = (1275, 1650)  # US Letter at 150 dpi
_MARGIN, _LINE, _FONT = 60, 25, 18
_MATERIALS = ("brass", "canvas", "cedar", "copper", "glass", "nylon", "rubber", "steel")
_ITEMS = ("bolts", "brackets", "cables", "clamps", "hinges", "panels", "valves", "washers")
_PLACES = ("Antwerp", "Bergen", "Cork", "Durban", "Kobe", "Leeds", "Porto", "Quito")


@dataclass(frozen=True)
class Workload:
    settings: Settings
    model: str
    detail: Detail
    max_tokens: int
    runs: int
    folder: Path  # for the pages

    def page(self, purpose: str) -> Path:
        """Each purpose has other text all over its page, so no tile of it is in any cache."""
        path = self.folder / f"{purpose}.png"
        if not path.exists():
            draw_page(purpose).save(path)
        return path


@dataclass(frozen=True)
class Script:
    """Plain transformers' answer about one page. The other sides are held to it."""

    page: Path
    token_ids: tuple[int, ...]
    text: str
    prompt_tokens: int

    @property
    def follow_up(self) -> list[str]:
        return [QUESTIONS[0], self.text, QUESTIONS[1]]


def draw_page(seed: str, size: tuple[int, int] = _SIZE) -> Image.Image:
    chance = random.Random(seed)
    page = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(_FONT)
    for top in range(_MARGIN, size[1] - _MARGIN, _LINE):
        for left in (_MARGIN, size[0] // 2 + 10):
            draw.text((left, top), _order(chance), fill="black", font=font)
    return page


def _order(chance: random.Random) -> str:
    material, item, place = map(chance.choice, (_MATERIALS, _ITEMS, _PLACES))
    number, count, cents = chance.randrange(10**4, 10**5), chance.randrange(2, 999), chance.random()
    return f"Order {number}: {count} {material} {item} shipped to {place} for ${cents * 9999:,.2f}"
