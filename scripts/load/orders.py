"""The seeded list of requests. Each has a tag of its own in its question and in its file."""

import random
import re
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

from tests.support.files import text_picture, write_pdf

MODELS = ("qwen2_vl", "llava", "qwen3_vl", "smolvlm")
TOKENS = 24
ENDLESS_TOKENS = 6000  # for a request that is to be cut off
TAG = re.compile(r"u(\d+)r\d+x")

# A route, and what goes wrong on it. Every round of these is shuffled anew.
ROUND = (
    *[("API, whole", "")] * 2,
    *[("API, streamed", "")] * 3,
    ("API, Reason", ""),
    *[("Page, Chat", "")] * 3,
    ("Page, Reason", ""),
    *[("Page, Compare", "")] * 2,
    ("API, whole", "disconnect"),
    ("API, streamed", "disconnect"),
    ("API, Reason", "disconnect"),
    ("API, any", "bad file"),
    ("Page, any", "bad file"),
    ("Page, any", "disconnect"),
    *[("Page, any", "stop")] * 2,
)
ROUTES = sorted({route for route, _ in ROUND if not route.endswith("any")})


@dataclass(frozen=True)
class Order:
    tag: str
    user: int
    route: str
    mishap: str
    model: str
    other_model: str  # Compare's second, and Reason's summariser
    file: Path | None
    follows_up: bool
    patience: float  # seconds before hanging up on an answer that is not streamed

    @property
    def question(self) -> str:
        # First for the sidebar's title, and last because the end of a prompt counts most.
        return f"{self.tag} what is shown here? {self.tag}"

    @property
    def is_cut_off(self) -> bool:
        return self.mishap in ("stop", "disconnect")

    @property
    def tokens(self) -> int:
        return ENDLESS_TOKENS if self.is_cut_off else TOKENS


@dataclass
class Outcome:
    answers: list[str] = field(default_factory=list)
    refusal: str = ""


class CheckError(Exception):
    def __init__(self, check: str, detail: str) -> None:
        super().__init__(detail)
        self.check = check


def check_tags(user: int, received: str) -> None:
    if strange := {match[0] for match in TAG.finditer(received) if int(match[1]) != user}:
        raise CheckError("wrong answer", f"user {user} was sent {sorted(strange)}")


def make_orders(folder: Path, users: int, count: int, seed: int) -> list[Order]:
    chance = random.Random(seed)
    kinds: list[tuple[str, str]] = []
    while len(kinds) < count:
        kinds += chance.sample(ROUND, len(ROUND))
    folder.mkdir(parents=True)
    bad_files = cycle((_cut_picture, _broken_pdf, _noise, _locked_pdf, _empty))
    models = [MODELS[user % len(MODELS)] for user in range(users)]
    orders = []
    for number, (route, mishap) in enumerate(kinds[:count]):
        user = number % users
        tag = f"u{user}r{number}x"
        if route.endswith("any"):
            route = chance.choice([name for name in ROUTES if name[:3] == route[:3]])
        if chance.random() < 0.3:
            models[user] = chance.choice(MODELS)
        make = chance.choice((None, _picture, _picture, _pdf))
        make = next(bad_files) if mishap == "bad file" else make
        file = make(folder / tag, chance) if make else None
        follows_up = route == "Page, Chat" and not mishap and chance.random() < 0.5
        other, patience = chance.choice(MODELS), chance.uniform(0.05, 1)
        orders.append(
            Order(tag, user, route, mishap, models[user], other, file, follows_up, patience)
        )
    return orders


def make_warm_up(folder: Path) -> list[Order]:
    """Each model's thread starts with its first request and stays, as OpenCV's do with OCR's."""
    picture = _picture(folder / "warm-up", random.Random(0))
    asked = [("API, whole", model, None) for model in MODELS[1:]]
    asked += [("API, Reason", MODELS[0], picture)]
    return [
        Order(model, 0, route, "", model, model, file, False, 0) for route, model, file in asked
    ]


def _picture(stem: Path, chance: random.Random) -> Path:
    path = stem.with_suffix(chance.choice((".png", ".jpg", ".webp")))
    text_picture(stem.name, (chance.randint(200, 1200), chance.randint(200, 900))).save(path)
    return path


def _pdf(stem: Path, chance: random.Random) -> Path:
    pages = [f"Page {page + 1} of {stem.name}" for page in range(chance.randint(1, 2))]
    return write_pdf(stem.with_suffix(".pdf"), pages)


def _locked_pdf(stem: Path, chance: random.Random) -> Path:
    return write_pdf(stem.with_suffix(".pdf"), [stem.name], password="unknown")


def _cut_picture(stem: Path, chance: random.Random) -> Path:
    return _write(stem.with_suffix(".png"), b"\x89PNG\r\n\x1a\n" + chance.randbytes(40))


def _broken_pdf(stem: Path, chance: random.Random) -> Path:
    return _write(stem.with_suffix(".pdf"), b"%PDF-1.7\n" + chance.randbytes(2000))


def _noise(stem: Path, chance: random.Random) -> Path:
    return _write(stem.with_suffix(".mp4"), chance.randbytes(5000))


def _empty(stem: Path, chance: random.Random) -> Path:
    return _write(stem.with_suffix(".jpg"), b"")


def _write(path: Path, data: bytes) -> Path:
    path.write_bytes(data)
    return path
