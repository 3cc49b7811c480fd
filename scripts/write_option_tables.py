"""Rewrites the manual's tables of flags, variables and limits from the code that defines them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from pydantic_settings import BaseSettings

from vlm_demo.cli.serve import FLAGS
from vlm_demo.core.limits import Limits
from vlm_demo.core.settings import Settings

DOCS = Path(__file__).resolve().parent.parent / "docs"
_TABLE = re.compile(r"(<!-- generated: (\w+) -->\n)(?:\|.*\n)*")


def flags() -> Iterator[str]:
    yield "| Flag | Takes | |\n|---|---|---|\n"
    for name, annotation in FLAGS.items():
        optional, option = get_args(annotation)
        takes = [each for each in get_args(get_args(optional)[0]) if isinstance(each, str)]
        shown = ", ".join(f"`{each}`" for each in filter(None, takes or [option.metavar]))
        yield f"| `--{name.replace('_', '-')}` | {shown} | {option.help} |\n"


def described(settings: type[BaseSettings]) -> Iterator[str]:
    yield "| Variable | Default | |\n|---|---|---|\n"
    for name, field in settings.model_fields.items():
        if field.description:
            variable = f"{settings.model_config['env_prefix']}{name.upper()}"
            yield f"| `{variable}` | {_shown(field.default)} | {field.description} |\n"


def _shown(default: object) -> str:
    if isinstance(default, bool):
        return "On" if default else "Off"
    if isinstance(default, int | float):
        return f"{default:,}"
    return f"`{default}`" if isinstance(default, str) else ""


def with_tables(text: str) -> str:
    tables = {"flags": flags(), "variables": described(Settings), "limits": described(Limits)}
    return _TABLE.sub(lambda found: found[1] + "".join(tables[found[2]]), text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
