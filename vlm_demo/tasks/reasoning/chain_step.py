"""One step of a reasoning chain, and the title that marks a step as the answer."""

import re
from dataclasses import dataclass

ANSWER_TITLE = re.compile(r"(?:the |my )?(?:final[ _]?|correct |short )?answer(?: is)?", re.I)


@dataclass(frozen=True)
class Step:
    """`title` is empty where the chain gave none."""

    title: str
    content: str
