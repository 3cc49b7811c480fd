"""Formulas in a text layer: finding them, and LaTeX for those that lie along one line."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from vlm_demo.documents.layout.blocks import touching
from vlm_demo.media.file import Font, Glyph, Word
from vlm_demo.media.pdf.lines import Line
from vlm_demo.media.pdf.rows import rows_of

_MATH_FONT = re.compile(r"(?i)math|(cmb?|mt|[tp]x)(mi|sy|ex)|ms[ab]m|eu[fs][mb]|rsfs|mjx|katex")
# Fonts whose letters stand for others, with the command for them. Large brackets have none.
_ALPHABETS = {"msbm": "mathbb", "euf": "mathfrak", "cmsy|rsfs|eus|symbols|callig": "mathcal"}
_BRACKET_FONT = re.compile(r"(?i)(cm|mt|[tp]x)ex|extension|[_-]size\d")
_FUNCTION = re.compile(r"(?:arc)?(?:sin|cos|tan|cot)h?|log|ln|exp|lim|max|min|sup|inf|det|dim|gcd")
_RELATION = re.compile("[=≤≥≈≡]")
_LETTERS = re.compile(r"[^\W\d_]+")
_ACCENTS = {"ˆ": "hat", "˜": "tilde", "¯": "bar", "˙": "dot", "¨": "ddot"}
_LOOSE_ACCENT = re.compile(rf"\\({'|'.join(_ACCENTS.values())})(?![ a-z\\])")
_COMMANDS = """
    ×times ÷div ±pm ∓mp ·cdot ⋅cdot ∘circ ◦circ ⊗otimes ⊕oplus ∧wedge ∨vee ∪cup ∩cap ∖setminus
    ≤leq ≥geq ⩽leq ⩾geq ≠neq ≈approx ∼sim ≃simeq ≅cong ≡equiv ∝propto ≪ll ≫gg ⊥perp ∣mid
    ∈in ∉notin ⊂subset ⊆subseteq ⊃supset ⊇supseteq ∅emptyset ∀forall ∃exists ¬neg
    →to ←leftarrow ↦mapsto ⇒Rightarrow ⇔Leftrightarrow ⟨langle ⟩rangle ⌊lfloor ⌋rfloor ⌈lceil ⌉rceil
    ∑sum ∏prod ∫int ∂partial ∇nabla ∞infty ′prime …ldots ⋯cdots ℓell ℏhbar †dagger ‖| ∥| \u0338not
    ∆Delta εvarepsilon ϵepsilon φvarphi ϕphi ϑvartheta λlambda ΛLambda {{ }} %% ## &&
"""
_SYMBOLS = {pair[0]: f"\\{pair[1:]} " for pair in _COMMANDS.split()} | {"−": "-", "∗": "*"}
_PREFIXED = re.compile("[−±].|[∑∏∫∂∇√∞¬∀∃]")  # which needs nothing before it
_SMALLER = 0.9
_OFF_THE_LINE = 0.08  # ems


def spans_in(words: Sequence[Word]) -> Iterator[slice]:
    """The formulas among one row's words."""
    words, start = list(_without_emphasis(words)), 0
    for end in range(1, len(words) + 1):
        if end == len(words) or not _are_linked(words[end - 1], words[end]):
            span = words[start:end]
            if any(map(_is_math, span)) and any(map(_has_variable, span)):
                yield slice(start, end)
            start = end


def is_equation(words: Sequence[Word]) -> bool:
    """Whether they are one, with nothing else."""
    has_relation = any(_RELATION.search(word.text) for word in words)
    # A formula's digits are upright, so these are a note in italics, such as "m = 1,000 kg".
    is_note = not any(map(_is_math, words)) and any(
        word.font.italic and re.search(r"\d", word.text) for word in words
    )
    is_prose = is_note or any(map(_is_prose, words))
    return has_relation and any(map(_has_variable, words)) and not is_prose


def equations_in(lines: list[Line]) -> list[list[Line]]:
    """Several under one another go apart, since a model tends to skip one of them."""
    from_the_top = sorted(lines, key=lambda line: line.box[1])
    rows = touching(from_the_top, lambda a, b: a.box[1] < b.box[3] and b.box[1] < a.box[3])
    sizes = [_relation_size(row) for row in rows]  # a sum's limits have a small one
    are_whole = min(sizes) > _SMALLER * max(sizes)
    return rows if are_whole else [lines]


def _relation_size(lines: list[Line]) -> float:
    glyphs = (glyph for line in lines for word in line.words for glyph in word.glyphs)
    return max((glyph.size for glyph in glyphs if _RELATION.search(glyph.text)), default=0)


def lies_along_one_line(lines: Sequence[Line]) -> bool:
    """But for its scripts. Limits may stand over and under a sign, and reach beyond it."""
    size = max(line.size for line in lines)
    rows = rows_of([line for line in lines if line.size >= _SMALLER * size])
    has_limits = any(re.search("[∑∏⋃⋂]|lim|max|min|sup|inf", line.text) for line in lines)
    return len(lines) == 1 or (len(rows) == 1 and not has_limits)


def characters(words: Sequence[Word]) -> str:
    """Without the parts of large brackets, which a text layer gives as letters."""
    glyphs = (g for word in words for g in word.glyphs if not _BRACKET_FONT.search(g.font.name))
    return "".join(g.text for g in glyphs) or "".join(word.text for word in words)


def bold_letters(words: Sequence[Word]) -> str:
    """Those that are bold wherever they stand, as vectors are."""
    glyphs = [glyph for word in words for glyph in word.glyphs]
    bold, plain = ({c for g in glyphs if g.font.bold == x for c in g.text} for x in (True, False))
    return "".join(sorted(filter(str.isalpha, bold - plain)))


def latex_of(words: Sequence[Word]) -> str | None:
    """None if a character has no command here."""
    glyphs = [glyph for word in words for glyph in word.glyphs]
    if not glyphs:
        return None
    try:
        latex = re.sub(r" (?![A-Za-z])|(?<![A-Za-z]) ", "", _latex(glyphs))
    except KeyError:
        return None
    return None if _LOOSE_ACCENT.search(latex) else latex.replace(r"\cdot" * 3, r"\cdots")


def in_sentence(latex: str) -> str:
    """Between dollar signs, without the punctuation of the sentence around it."""
    before, after = latex[: len(latex) - len(latex.lstrip('“‘"'))], ""
    latex = latex.removeprefix(before)
    while found := re.search(r"(?:(?<![\\t])[.,;:?”’\"]|-\\mathrm\{\w+\}\)?|[)\]])$", latex):
        if found[0] in ")]" and _open_brackets(latex) >= 0:
            break
        latex, after = latex[: found.start()], re.sub(r"\\mathrm|[{}]", "", found[0]) + after
    if latex[:1] in "([" and _open_brackets(latex) > 0:
        before, latex = before + latex[:1], latex[1:]
    return f"{before}${latex}${after}"


def _open_brackets(text: str) -> int:
    return sum(map(text.count, "([")) - sum(map(text.count, ")]"))


def _without_emphasis(words: Sequence[Word]) -> Iterator[Word]:
    """Among words in italics, a slant does not make "it" or "B" a variable. A maths font does."""
    for _, group in groupby(words, lambda word: _is_prose(word) and not word.font.italic):
        stretch = list(group)
        is_emphasis = any(map(_is_prose, stretch))
        for word in stretch:
            upright = (g._replace(font=g.font._replace(italic=False)) for g in word.glyphs)
            yield word._replace(glyphs=tuple(upright)) if is_emphasis else word


def _are_linked(first: Word, second: Word) -> bool:
    if _is_prose(first) or _is_prose(second):
        return False
    end, start = first.text[-1], second.text[0]
    has_operator = _is_operator(end) or (_is_operator(start) and not _PREFIXED.match(second.text))
    is_argument = _FUNCTION.fullmatch(first.text) or (end == "," and _open_brackets(first.text) > 0)
    is_after_script = _is_script(first.glyphs[-1], second.glyphs[0]) and _has_variable(second)
    is_touching = second.box[0] - first.box[2] < second.glyphs[0].size / 10
    are_math = is_after_script or (_is_math(first) and _is_math(second))
    return bool(has_operator or is_argument or is_touching or are_math)


def _is_operator(character: str) -> bool:
    return unicodedata.category(character) == "Sm" or character in "/·◦"


def _is_math(word: Word) -> bool:
    """By its font, a sign that prose lacks, or a variable with a raised or lowered part."""
    return (
        any(_MATH_FONT.search(glyph.font.name) for glyph in word.glyphs)
        or any(_is_operator(each) and each > "\u2200" for each in word.text)
        or any(_is_variable(a) and _is_script(b, a) for a, b in pairwise(word.glyphs))
    )


def _is_prose(word: Word) -> bool:
    if not word.glyphs or word.struck or any(_is_foreign(each) for each in word.text):
        return True
    is_price = any(unicodedata.category(each) == "Sc" for each in word.text)
    return not _is_math(word) and (is_price or any(_names(glyph) for glyph in word.glyphs))


def _is_foreign(character: str) -> bool:
    name = unicodedata.name(unicodedata.normalize("NFKC", character)[0], "")
    return unicodedata.category(character) != "Lm" and (
        character.isalpha() and not name.startswith(("LATIN", "GREEK"))
    )


def _names(glyph: Glyph) -> list[str]:
    """Its words, as opposed to variables and functions. Two italic letters may be a product."""
    runs = [] if _MATH_FONT.search(glyph.font.name) else _LETTERS.findall(glyph.text)
    return [run for run in runs if len(run) > 1 + glyph.font.italic and not _FUNCTION.match(run)]


def _is_variable(glyph: Glyph) -> bool:
    is_slanted = glyph.font.italic or bool(_MATH_FONT.search(glyph.font.name))
    return is_slanted and any(map(str.isalpha, glyph.text)) and not _names(glyph)


def _has_variable(word: Word) -> bool:
    return any(map(_is_variable, word.glyphs))


def _is_script(glyph: Glyph, base: Glyph) -> bool:
    is_off = abs(glyph.baseline - base.baseline) > _OFF_THE_LINE * base.size
    return is_off and glyph.size < _SMALLER * base.size


def _is_small_capitals(glyph: Glyph, base: Glyph) -> bool:
    return glyph.text.isupper() and not _is_script(glyph, base)


def _latex(glyphs: list[Glyph]) -> str:
    """Each full-sized glyph, followed by the smaller ones that stand before the next."""
    sizes = [g.size for g in glyphs if not _is_operator(g.text[0])] or [glyphs[0].size]
    usual = max((g for g in glyphs if g.size <= max(sizes)), key=lambda glyph: glyph.size)
    bases = [
        glyph
        for glyph in glyphs
        if glyph.size >= _SMALLER * usual.size or _is_small_capitals(glyph, usual)
    ]
    scripts = {base: (list[Glyph](), list[Glyph]()) for base in bases}
    hosts = [base for base in bases if base.text not in _ACCENTS]
    last, side = usual, 0
    for glyph in (glyph for glyph in glyphs if glyph not in scripts):
        base = max((b for b in hosts if b.left <= glyph.left), key=lambda b: b.left, default=glyph)
        if last is usual or glyph.size >= _SMALLER * last.size:  # or it is a script's own script
            last, side = glyph, int(glyph.baseline < usual.baseline)
        scripts[base][side].append(glyph)  # one with no base is as unknown as a strange sign
    return "".join(
        _spelt(base) + "".join(f"{m}{{{_latex(s)}}}" for m, s in zip("_^", both, strict=True) if s)
        for base, both in scripts.items()
    )


def _spelt(glyph: Glyph) -> str:
    if _BRACKET_FONT.search(glyph.font.name) and glyph.text.isascii():
        raise KeyError(glyph.text)
    latex = ""
    for piece in re.findall("[A-Za-z]+|.", glyph.text):
        if _FUNCTION.fullmatch(piece):
            latex += f"\\{piece} "
        elif piece in _names(glyph):
            latex += f"\\mathrm{{{piece}}}"
        else:
            latex += "".join(symbol(character, glyph.font) for character in piece)
    return latex


def symbol(character: str, font: Font) -> str:
    """Raises `KeyError` for one that has no command here."""
    if character in _ACCENTS:
        return f"\\{_ACCENTS[character]} "
    plain = character if character in _SYMBOLS else unicodedata.normalize("NFKC", character)
    if plain in _SYMBOLS or len(plain) > 1:
        return _SYMBOLS[plain]
    name = unicodedata.name(character, "")
    if re.fullmatch("[A-Za-z]", plain):
        fonts = (to for like, to in _ALPHABETS.items() if re.search(like, font.name, re.I))
        styles = {"DOUBLE": "mathbb", "SCRIPT C": "mathcal", "BOLD": "mathbf"}
        named = (to for word, to in styles.items() if word in name)
        command = next(fonts, None) or next(named, "mathbf" * font.bold)
        return f"\\{command}{{{plain}}}" if command else plain
    if re.fullmatch("[α-ξπρσ-ωΓΔΘΞΠΣΦΨΩ]", plain):
        letter = unicodedata.name(plain).split()[-1]
        return f"\\{letter.lower() if plain.islower() else letter.title()} "
    return plain if re.fullmatch(r"[\d()\[\]+\-=<>/|.,;:!?'*“”‘’\"]", plain) else _SYMBOLS[plain]
