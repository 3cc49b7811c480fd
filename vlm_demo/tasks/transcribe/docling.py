"""Granite-Docling's reading of a page or of its regions, held to the page's own words."""

import html
import re
import unicodedata
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import product
from typing import Any

from PIL import Image
from rapidfuzz import fuzz

from vlm_demo.backends.contract import Backend, Picture, PromptTurn, Request
from vlm_demo.core.events import Status
from vlm_demo.core.options import Detail, Sampling
from vlm_demo.documents.layout import formulas, margins, tables
from vlm_demo.documents.layout.blocks import Block, Region, insert_in_order, touching
from vlm_demo.documents.layout.reader import PIXELS, LaidOut, cut_out
from vlm_demo.media.file import Font
from vlm_demo.media.geometry import Box, is_centred_in
from vlm_demo.tasks.transcribe.page import Fault, Page, agree

PAGE_TOKENS = 6000  # what its context has room for beside a page

_PAGE, _FORMULA, _TABLE = "Convert this page to docling.", "<formula>", "Convert table to OTSL."
_FINEST: Detail = "high"
_ROOM = 0.002  # of the page's height, around a region; more would take in the next line
_LESS_THAN = "\ue100"  # docling-core takes every < for a tag
_TOKEN = re.compile(r"</?[a-z][^<>]*>|&\w+;|\\[a-zA-Z]+|([-−(]?\d+(?:[.,]\d+)*[)%]?|[^\W\d_]+)")
_SPARE_SPACE = re.compile(r"(\\text\w* ?\{[^{}]*\}|\\[a-zA-Z]+ (?=[a-zA-Z])|\\\\ |\\.)|\s")
_LOOKALIKES = str.maketrans("−–∆∑∏", "--ΔΣΠ")
_ALIKE = 50  # per cent, of a misread word and the right one
_STRAY_WORDS = 0.1


def page_request(page: Page, detail: Detail | None, max_tokens: int) -> Request:
    return _request(_upright(page), f"page {page.number}", _PAGE, detail or _FINEST, max_tokens)


def read_page(
    page: Page, backend: Backend, request: Request
) -> Generator[Status, None, LaidOut | Fault]:
    """The model's order and formulas. Nothing that the layout method read is lost."""
    reply, fault = yield from page.ask(backend, request)
    theirs = [] if fault else list(_blocks_in(reply))
    if not theirs:
        return fault or "malformed"
    ours = page.second_opinion.filled({})
    blocks: list[Block] = []
    unseen: list[Block] = []
    for group in touching([*theirs, *ours.blocks, *ours.furniture], _overlap):
        written = [block for block in theirs if block in group]
        printed = [block for block in ours.blocks if block in group]
        if not written:
            unseen += printed
        elif printed:
            blocks += _checked(written, printed, page.second_opinion)
        elif len(written) == len(group):  # in a picture or by hand, so there is nothing to check
            blocks += written
    for block in unseen:
        insert_in_order(block, blocks)
    return replace(ours, blocks=blocks, unread=ours.unread and "some")


def read_regions(
    page: Page, backend: Backend, token_limit: int
) -> Generator[Status, None, dict[Region, str]]:
    """Those for which the model wrote something that agrees with the page."""
    regions, picture, written = page.laid_out.regions, _upright(page), {}
    for number, region in enumerate(regions, 1):
        patch = cut_out(picture, region.box, 2 * _ROOM, _ROOM)
        is_table, is_wide = region.kind == "table", patch.width > 2 * patch.height
        # A patch is stretched over a row of one, two or four square tiles.
        details: list[Detail] = ["medium", "high"] if is_wide else ["low", "medium"]
        tokens = min(100 + (3 if is_table else 8) * len(region.printed), PAGE_TOKENS, token_limit)
        stage = f"{region.kind.capitalize()} {number} of {len(regions)}"
        for detail in (_FINEST,) if is_table else details:
            if page.action.cancelled or region in written:
                break
            prompt = _TABLE if is_table else _FORMULA
            request = _request(patch, f"the {region.kind}", prompt, detail, tokens)
            reply, fault = yield from page.ask(backend, request, stage)
            if not fault and (text := _region_text(region, reply, page.laid_out.is_exact)):
                written[region] = text
    return written


def _upright(page: Page) -> Image.Image:
    return page.media.picture(page.number, 2 * PIXELS).rotate(page.second_opinion.turn, expand=True)


def _request(image: Image.Image, label: str, prompt: str, detail: Detail, tokens: int) -> Request:
    turn = PromptTurn("user", (Picture(image, label), prompt))
    return Request((turn,), detail, Sampling(max_tokens=tokens))


def _blocks_in(doctags: str) -> Iterator[Block]:
    """Without headers and footers, which the layout method tells from a page's own data."""
    from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

    # As plain text, a list's items keep their boxes and their printed numbers.
    doctags = re.sub(r"</?(un)?ordered_list>", "", doctags).replace("list_item>", "text>")
    doctags = re.sub(r"<(?!/?[a-z_][\w+#]*>)", _LESS_THAN, doctags)
    pages = DocTagsDocument.from_doctags_and_image_pairs([doctags], None)
    for item, _ in DoclingDocument.load_from_doctags(pages).iterate_items():
        if (block := _block_of(item)) and block.text and block.kind not in margins.KINDS:
            escaped = "&lt;" if block.text.startswith("<table") else "<"
            yield replace(block, text=block.text.replace(_LESS_THAN, escaped))


def _block_of(item: Any) -> Block | None:
    kind, text = item.label.value.replace("_", "-"), getattr(item, "text", "").strip()
    cells: tuple[tuple[str, int], ...] = ()
    if hasattr(item, "data"):
        kind, text = "table", tables.formatted(_grid(item.data.grid))
        narrow = (cell for cell in item.data.table_cells if cell.col_span == 1)
        cells = tuple((cell.text, cell.start_col_offset_idx) for cell in narrow)
    forms = {
        "formula": f"$${_tidy(text)}$$",
        "code": f"```\n{text}\n```",
        "checkbox-selected": f"[x] {text}",
        "checkbox-unselected": f"[ ] {text}",
    }
    text = text and forms.get(kind, re.sub(r"^[·•]\s*", "- ", text))
    level = {"title": 1, "section-header": getattr(item, "level", 0) + 1}.get(kind, 0)
    if not item.prov:
        return None
    return Block(kind, item.prov[0].bbox.as_tuple(), text, level, cells=cells)


def _grid(rows: list[list[Any]]) -> tables.Grid:
    """docling-core repeats a cell in each place that it spans."""
    has_subheadings = rows[1:] and (rows[0][0].row_span > 1 or not rows[1][0].text)
    headings = 2 if has_subheadings else 1
    return [
        [
            tables.Cell((0, 0, 0, 0), y < headings, cell.col_span, cell.row_span, cell.text)
            for x, cell in enumerate(row)
            if (cell.start_col_offset_idx, cell.start_row_offset_idx) == (x, y)
        ]
        for y, row in enumerate(rows)
    ]


def _tidy(latex: str) -> str:
    """The model puts a space after every token, and may leave several rows in no environment."""
    latex = _SPARE_SPACE.sub(r"\1", latex)
    has_loose_rows = "\\\\" in latex and "\\begin" not in latex and "\\substack" not in latex
    return rf"\begin{{aligned}}{latex}\end{{aligned}}" if has_loose_rows else latex


def _overlap(first: Block, second: Block) -> bool:
    return is_centred_in(first.box, second.box) or is_centred_in(second.box, first.box)


def _checked(written: list[Block], printed: list[Block], ours: LaidOut) -> list[Block]:
    """Two readings of one part of a page. A text layer's prose and tables are exact."""
    kinds = {block.kind for block in written}
    joined, own = ("\0".join(block.text for block in each) for each in (written, printed))
    regions = [r for r in ours.regions if any(is_centred_in(r.box, b.box) for b in printed)]
    if not all(_keeps_columns(block, region) for block, region in product(written, regions)):
        return printed
    text = None
    if kinds == {"formula"}:
        known = "".join(region.printed for region in regions) if ours.is_exact else own
        text = _checked_formula(joined, known, ours.is_exact)
    elif not ours.is_exact or (kinds - {block.kind for block in printed}) & {"table", "code"}:
        text = _checked_words(joined, own)
    parts = text.split("\0") if text else []
    return [replace(b, text=part) for b, part in zip(written, parts, strict=False)] or printed


def _region_text(region: Region, reply: str, is_exact: bool) -> str | None:
    if region.kind == "table":
        blocks = [block for block in _blocks_in(reply) if block.kind == "table"]
        if not all(_keeps_columns(block, region) for block in blocks):
            return None
        found = "\n\n".join(block.text for block in blocks)
        # A cell of several lines is in order only in the grid, and the grid may be wrong.
        return _checked_words(found, region.printed) or _checked_words(found, region.text)
    latex = _tidy(re.sub(r"</?(?:formula|doctag|loc_\d+)>", "", reply))
    checked = _checked_formula(latex, region.printed, is_exact)
    if checked and "bf" not in checked and "bold" not in checked:
        checked = _respelt(checked, {letter: rf"\mathbf{{{letter}}}" for letter in region.bold})
    return checked and (f"$${checked}$$" if region.kind == "formula" else f"${checked}$")


def _keeps_columns(table: Block, region: Region) -> bool:
    """A miscounted empty cell makes a credit a debit, and leaves all the words in order."""
    placed: list[tuple[int, Box]] = []
    for text in {text for text, _ in table.cells}:
        columns = [column for each, column in table.cells if each == text]
        boxes = [box for each, box in region.lines if each.split() == text.split()]
        if len(columns) == len(boxes):
            placed += zip(columns, boxes, strict=True)
    return all(
        (left[0] + left[2]) / 2 < right[0] and left[2] < (right[0] + right[2]) / 2
        for (first, left), (second, right) in product(placed, repeat=2)
        if first < second
    )


def _checked_words(written: str, printed: str) -> str | None:
    """With each misread word put right. None if a number, the order or many words differ."""
    found = [each for each in _TOKEN.finditer(written) if each[1]]
    theirs, own = [each[1] for each in found], list(filter(None, _TOKEN.findall(printed)))
    lost = Counter(own) - Counter(theirs)
    for _, start, end, first, last in SequenceMatcher(None, theirs, own, False).get_opcodes():
        for n, right in zip(range(start, end), own[first:last], strict=False):
            if lost[right] and fuzz.ratio(theirs[n], right) >= _ALIKE:
                theirs[n], lost[right] = right, lost[right] - 1
    for each, word in zip(found[::-1], theirs[::-1], strict=True):
        written = written[: each.start()] + word + written[each.end() :]
    strays = (Counter(theirs) - Counter(own)) + (Counter(own) - Counter(theirs))
    is_in_order = [x for x in theirs if x not in strays] == [x for x in own if x not in strays]
    is_whole = strays.total() <= _STRAY_WORDS * len(own) and not re.search(r"\d", "".join(strays))
    return written if is_in_order and is_whole else None


def _checked_formula(latex: str, printed: str, is_exact: bool) -> str | None:
    """It must set the letters, digits and signs that are printed. One wrong letter is put right."""
    from latex2mathml.converter import convert

    try:
        shown = html.unescape(re.sub("<[^>]*>", "", convert(re.sub(r"[$&\0]", " ", latex))))
    except Exception:  # it has an error of its own for each kind of broken LaTeX
        return None
    own, theirs = _signs(printed), _signs(shown)
    invented, lost = "".join((theirs - own).elements()), "".join((own - theirs).elements())
    if not is_exact:  # OCR misses much of a formula, but seldom reads one digit as another
        changes_digit = re.search(r"\d", invented) and re.search(r"\d", lost)
        return latex if agree(own, theirs) and not changes_digit else None
    digits = unicodedata.normalize("NFKC", printed)
    if not theirs or any(number not in digits for number in re.findall(r"\d+(?:\.\d+)?", latex)):
        return None
    if len(invented) == len(lost) == 1 and (invented + lost).isalpha() and theirs[invented] == 1:
        with suppress(KeyError):
            fixed = _respelt(latex, {invented: formulas.symbol(lost, Font())})
            return fixed if fixed != latex else None
    # A glyph with no Unicode value may be any letter.
    is_explained = len(invented) <= printed.count("\ufffd") and not re.search(r"\d", invented)
    return latex if is_explained and not lost else None


def _respelt(latex: str, letters: dict[str, str]) -> str:
    """Not in the names of commands and environments."""
    pattern = r"\\(?:begin|end)(?:\{\w+\})+|\\[a-zA-Z]+|."
    return _tidy(re.sub(pattern, lambda token: letters.get(token[0], token[0]), latex))


def _signs(text: str) -> Counter[str]:
    plain = unicodedata.normalize("NFKD", text).translate(_LOOKALIKES)
    return Counter(
        c for c in plain if c in "=+-<>" or unicodedata.category(c) in ("Ll", "Lu", "Nd")
    )
