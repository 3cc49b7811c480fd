"""What a tab shows before its first question."""

import base64
from collections.abc import Sequence

from vlm_demo.ui.assets import Example
from vlm_demo.ui.markdown import plain


def welcome_html(heading: str, invitation: str, examples: Sequence[Example]) -> str:
    cards = "".join(
        '<button type="button" class="example">'
        f'<img src="{_inline(example)}" alt=""><span>{plain(example.question)}</span></button>'
        for example in examples
    )
    return (
        f'<div class="welcome"><h2>{heading}</h2><p>{invitation}</p>'
        f'<div class="example-cards">{cards}</div></div>'
    )


def _inline(example: Example) -> str:
    return f"data:image/png;base64,{base64.b64encode(example.thumbnail.read_bytes()).decode()}"
