"""The reasoner's and the summariser's prompts, and the prompts and chains that users bring."""

import re
from dataclasses import dataclass
from pathlib import Path

from vlm_demo.core.errors import InputError
from vlm_demo.core.text import parse_toml, text_chunks
from vlm_demo.media.disk import file_version

ASK_FOR_STEPS = (
    "{question}\n\nReason step by step about what you see. Number the steps, and write each as"
    ' "Title: content". End with a line that starts "Final answer:".'
)
# Added to the reasoner's prompt where the kept steps cannot be put in the model's mouth.
ASK_TO_GO_ON = (
    "\n\nThese steps are already written. Do not repeat them: write only what follows.\n\n{chain}"
)
ASK_FOR_SUMMARY = (
    "Someone made these notes. They may hold mistakes.\n\n{chain}\n\nCheck the notes against what"
    " you see. Use them if they are sound, and discard them if not. Give the final answer alone"
    " on the first line, then your reasoning in a sentence or two.\n\nQuestion: {question}"
)

# A small model ignores requests for a format, so each part is started for it.
GUIDED_QUESTION = (
    "Describe the picture in detail, then explain your reasoning for this question: {question}"
)
LOOK, READ, CONCLUDE = "Look", "Read the values", "Conclude"
GUIDED_STEPS = {  # each title, and the first words of its step
    LOOK: "The picture shows",
    READ: "According to the picture,",
    CONCLUDE: "Therefore,",
}
GUIDED_CONCLUSION = "Therefore, the answer is {}."
ASK_FOR_A_SENTENCE = "{question}\nAnswer in a full sentence."
ASK_BRIEFLY = "{question}\nAnswer with a single word or number."
ASK_FOR_A_VALUE = "What is the value of {}?\nAnswer with a single word or number."
ASK_FOR_A_FORMULA = "Write each request as a formula."

_PLACEHOLDER = re.compile(r"\{(question|chain)\}")
_PICTURES = "{pictures}"
_QUOTING = "Put a prompt between three single quotes to keep its backslashes."
_ESCAPED_TEX = re.compile(r"[\b\f]|\t(?:imes|ext)|\right")  # what TOML makes of \boxed or \frac
_NEEDS = {"reasoner": ("{question}",), "summariser": ("{question}", "{chain}")}


@dataclass(frozen=True)
class Prompts:
    """A prompt from a file is sent as it is, and no step is started for its model."""

    reasoner: str | None = None
    summariser: str | None = None


def fill(template: str, question: str, chain: str = "") -> tuple[str, str]:
    """The text before the pictures and the text after. Braces that a user typed stay as text."""
    values = {"question": question, "chain": chain}
    before, _, after = template.rpartition(_PICTURES)
    lead, text = (_PLACEHOLDER.sub(lambda m: values[m[1]], part) for part in (before, after))
    return lead, text


def read_prompts(path: Path, name: str, max_chars: int) -> Prompts:
    text = read_text_file(path, name, max_chars)
    try:
        found = parse_toml(text, name)
    except InputError as error:
        raise InputError(f"{error} {_QUOTING}") from error
    found = {key.lower().replace("summarizer", "summariser"): value for key, value in found.items()}
    if not found or not found.keys() <= _NEEDS.keys():
        raise InputError(f"{name} must set reasoner, summariser or both, and nothing else.")
    for key, template in found.items():
        if not isinstance(template, str):
            raise InputError(f"{name}: {key} must be a text in quotes.")
        if _ESCAPED_TEX.search(template):
            raise InputError(f"{name}: a backslash in {key} was read as an escape. {_QUOTING}")
        if missing := [need for need in _NEEDS[key] if need not in template]:
            raise InputError(f"{name}: {key} needs the placeholder {missing[0]}.")
        if "<image>" in template or template.count(_PICTURES) > 1:
            raise InputError(f"{name}: in {key}, mark the pictures' place once, with {_PICTURES}.")
    return Prompts(**found)


_LINE_ENDING = re.compile("\r{0,2}\n|[\r\v\f\x85\u2028\u2029]")
_CONTROL = re.compile("[\0-\x06\x0e-\x19\x1c-\x1f]")  # less those that terminals leave in logs
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]{0,20}m")
_INVISIBLE = re.compile("[\\s\ufeff\u200b-\u200d\u2060]*")


def read_chain_file(path: Path | str, name: str, max_chars: int) -> str:
    return check_chain_text(read_text_file(path, name, max_chars), name, max_chars)


def check_chain_text(text: str, name: str, max_chars: int) -> str:
    """A pasted or uploaded chain, with plain line endings and no margins or terminal colours."""
    # A browser can send half of a surrogate pair, which no tokenizer or file would accept.
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return _checked(_COLOUR_CODE.sub("", whole), name, max_chars).lstrip("\n").rstrip()


def read_text_file(path: Path | str, name: str, max_chars: int) -> str:
    """A file's text with plain line endings. `name` is what the user calls the file."""
    text = ""
    for chunk in text_chunks(file_version(Path(path), name).path, name):
        if len(text := text + chunk) > max_chars + 2:
            break
    return _checked(text, name, max_chars)


def _checked(text: str, name: str, max_chars: int) -> str:
    text = _LINE_ENDING.sub("\n", text.lstrip("\ufeff").rstrip("\x1a"))
    if _CONTROL.search(text):
        raise InputError(f"{name} holds binary data, not plain text; save it as UTF-8 text.")
    if len(text) > max_chars:
        raise InputError(f"{name} is over the limit of {max_chars:,} characters; shorten it.")
    if _INVISIBLE.fullmatch(text):
        raise InputError(f"{name} is empty; add some text to it.")
    return text
