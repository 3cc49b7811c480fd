"""A report as HTML that runs no script and fetches nothing."""

import base64
import io
from collections.abc import Callable
from functools import cache
from itertools import count
from pathlib import PurePath

from jinja2 import Environment, PackageLoader, StrictUndefined

from vlm_demo.tasks.batch.cells import text_of
from vlm_demo.tasks.batch.scores import TITLES, describe_counts, describe_findings
from vlm_demo.tasks.report.comparison import Crop, Marked, Report, Scored

_MOST_CROPS = 80
_CROP_SIZE = (560, 420)


def fragment(report: Report) -> str:
    """For a page of any theme. Its styles reach nothing outside it."""
    return _render(report, is_document=False)


def document(report: Report) -> str:
    return _render(report, is_document=True)


def _render(report: Report, is_document: bool) -> str:
    loader = PackageLoader("vlm_demo.tasks.report", "")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    pages.filters |= {"text": text_of, "counts": describe_counts, "findings": describe_findings}
    pages.filters["at"] = dict.get
    names = [each.run.name for each in report.runs]
    short = [PurePath(name).name if PurePath(name).is_absolute() else name for name in names]
    return pages.get_template("report.html").render(
        titles=short if len(set(short)) == len(names) else names,
        report=report,
        fields=list(dict.fromkeys(name for each in report.runs for name in each.scores.fields)),
        metric=TITLES[report.metric],
        crop=_crops(),
        is_document=is_document,
    )


def _crops() -> Callable[[Scored, Marked, str], str]:
    """Each as a data address. Past the limit there are none, so that the file can be mailed."""
    made = count()

    def crop(scored: Scored, marked: Marked, name: str) -> str:
        source = marked.source(name)
        box, cut = tuple(source.get("box") or ()), scored.run.crop
        if not (cut and source["file"] and (box or not name)):
            return ""
        return encoded(cut, source["file"], int(source.get("page") or 1), box)

    @cache
    def encoded(cut: Crop, file: str, page: int, box: tuple[float, ...]) -> str:
        if next(made) >= _MOST_CROPS or (image := cut(file, page, box)) is None:
            return ""
        image, data = image.copy(), io.BytesIO()
        image.thumbnail(_CROP_SIZE)
        image.save(data, "JPEG", quality=75)
        return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"

    return crop
