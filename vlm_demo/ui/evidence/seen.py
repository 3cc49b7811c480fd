"""What the page remembers of a plan, without its decoded pictures."""

import secrets
from dataclasses import dataclass
from functools import partial
from typing import Self

from vlm_demo.backends.contract import Scaled
from vlm_demo.documents.boxes import gives_boxes
from vlm_demo.prompt.planning import Plan
from vlm_demo.prompt.sources import View
from vlm_demo.ui.previews import Previews


@dataclass(frozen=True)
class SeenPicture:
    digest: str
    page: int
    printed: str
    caption: str
    scaled: Scaled
    url: str | None  # without padding, and only if the model can point at it


class Seen(str):
    """The HTML of "What the model saw", with the facts that its answer's evidence needs."""

    id: str
    family: str
    pictures: tuple[SeenPicture, ...]

    @classmethod
    def of(cls, html: str, plan: Plan, previews: Previews) -> Self:
        points = gives_boxes(plan.spec.family)
        pictures = tuple(
            SeenPicture(
                view.digest,
                view.page,
                view.printed,
                view.caption,
                scaled,
                scaled_url(view, Scaled(scaled.size, scaled.size), previews) if points else None,
            )
            for view, scaled in zip(plan.views, plan.prepared.pictures, strict=True)
        )
        return cls.named(html, plan.spec.family, pictures)

    @classmethod
    def named(cls, html: str, family: str, pictures: tuple[SeenPicture, ...]) -> Self:
        seen = cls(html)
        seen.id, seen.family, seen.pictures = secrets.token_hex(6), family, pictures
        return seen


def scaled_url(view: View, scaled: Scaled, previews: Previews) -> str | None:
    key = (view.digest, view.caption, view.image.size, scaled)
    return previews.url(key, partial(scaled.draw, view.image), exact=True)
