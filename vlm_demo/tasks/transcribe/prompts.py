"""How each kind of model is asked for a page."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import ModelError, first_line

# Also written for a model that cannot write it itself.
UPRIGHT_HEADER = (
    "---\nprimary_language: null\nis_rotation_valid: true\nrotation_correction: 0\n"
    "is_table: false\nis_diagram: false\n---\n"
)
_TASK = (
    "Transcribe this page as Markdown, in reading order. Copy its words exactly and add none."
    " Write tables as HTML and formulas as LaTeX. Leave out running headers, footers and page"
    " numbers, and do not link to pictures."
)
_FORM = (
    f"Begin with this header, with the values that suit the page:\n{UPRIGHT_HEADER}"
    "The language is a two-letter code. If the page is sideways or upside down, set"
    " is_rotation_valid to false and rotation_correction to the anticlockwise turn that makes it"
    " upright: 90, 180 or 270. The page's text follows the header."
)
_ANCHOR = "The file lists this content, at positions from the bottom left. It may be incomplete."


@dataclass(frozen=True)
class Recipe:
    prompt: Callable[[str], str]  # from the anchor text
    longest_side: int
    max_tokens: int
    anchored: bool = True
    trained: bool = True  # on this very prompt, so nothing may be added to it
    clockwise: bool = False  # the direction of its rotation_correction


def plain_prompt(anchor: str) -> str:
    """Ours without the header, for when that is written for the model."""
    listed = f"{_ANCHOR}\nRAW_TEXT_START\n{anchor}\nRAW_TEXT_END\n" if anchor else ""
    return listed + _TASK


def recipe_for(entry: ModelEntry) -> Recipe:
    match entry.transcribe_prompt:
        case "olmocr-anchored":
            build = _olmocr_prompt(entry, "build_finetuning_prompt")
            return Recipe(build, 1024, 3000, clockwise=True)
        case "olmocr-yaml":
            prompt = _olmocr_prompt(entry, "build_no_anchoring_yaml_prompt")()
            return Recipe(lambda _: prompt, 1288, 4500, anchored=False)
        case "olmocr-v4":
            prompt = _olmocr_prompt(entry, "build_no_anchoring_v4_yaml_prompt")()
            return Recipe(lambda _: prompt, 1288, 8000, anchored=False)
    return Recipe(lambda anchor: f"{plain_prompt(anchor)}\n{_FORM}", 1288, 4500, trained=False)


def _olmocr_prompt(entry: ModelEntry, function: str) -> Callable[..., str]:
    try:
        return getattr(importlib.import_module("olmocr.prompts"), function)
    except (ImportError, AttributeError) as error:
        raise ModelError(
            f"{entry.name} needs its exact prompt from the olmocr package ({first_line(error)});"
            " run `pip install --no-deps olmocr`."
        ) from error
