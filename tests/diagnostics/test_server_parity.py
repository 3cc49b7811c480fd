import pytest

from vlm_demo.core.events import Text, Token
from vlm_demo.diagnostics.parity import walk
from vlm_demo.tasks.reply import Reply

END = "<end>"


def reply(*pieces, scored=True, other=-2.0):
    made = Reply("model")
    for piece in pieces:
        chosen = Token(0, piece.encode(), -0.5)
        if scored:
            made.apply(Token(0, chosen.data, -0.5, (chosen, Token(0, b"or", other))))
        if not piece.startswith("<"):
            made.apply(Text(piece))
    return made


@pytest.mark.parametrize(
    ("theirs", "compared", "divergence"),
    [
        (reply("A", " cat", END), 3, None),
        (reply("A", " cat"), 2, None),
        (reply("A", " cat", "<eos>"), 2, None),
        (reply("A", " cat", END, other=-2.05), 3, None),
        (reply("A", " cat", END, other=-2.2), 1, 0),
        (reply("A", " dog", " too"), 2, 1),
        (reply("A"), 1, 1),
        (reply("A", " cat", " too"), 3, 2),
        (reply("A cat", scored=False), 0, None),
        (reply("A cow", scored=False), 0, 1),
        (reply(), 0, 0),
    ],
)
def test_steps_are_compared_up_to_the_first_divergence(theirs, compared, divergence):
    steps, found = walk(reply("A", " cat", END), theirs, tolerance=0.1)
    assert (len(steps), found) == (compared, divergence)


def spelled(*tokens):
    """Each is a token's bytes, and the text that follows it."""
    made = Reply("model")
    for data, text in tokens:
        made.apply(Token(0, data, -0.5))
        made.apply(Text(text))
    return made


@pytest.mark.parametrize(
    ("halves", "last", "expected"),
    [
        (("", "猫"), "!", (4, None)),  # as vLLM spells them
        (("\ufffd", "\ufffd"), "!", (4, None)),
        (("", "猫"), "?", (4, 3)),
        (("", "犬"), "!", (3, 2)),
    ],
)
def test_halves_of_a_character_are_judged_by_the_text(halves, last, expected):
    ours = spelled((b" A", "A"), (b"\xe7\x8c", ""), (b"\xab", "猫"), (b"!", "!"))
    first, second = (half.encode() for half in halves)
    character = halves[1].replace("\ufffd", "猫")
    theirs = spelled((b"A", "A"), (first, ""), (second, character), (last.encode(), last))
    steps, found = walk(ours, theirs, tolerance=0.1)
    assert (len(steps), found) == expected
