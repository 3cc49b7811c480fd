import math

import pytest

from vlm_demo.core.events import Text, Token
from vlm_demo.tasks.compare import differing_words, shades
from vlm_demo.tasks.reply import Reply


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("The total is 1,200.50.", "the total is 1,200.05", (["1,200.50"], ["1,200.05"])),
        ("CHF 1'234.56", "CHF 1'284.56", (["1'234.56"], ["1'284.56"])),
        ("It rose by 5", "It never rose by -5", (["5"], ["never", "-5"])),
        ("红色的车", "蓝色的车", (["红"], ["蓝"])),
        ("Same.", "same", ([], [])),
    ],
)
def test_the_words_that_differ(first, second, expected):
    spans = differing_words(first, second)
    assert ([first[a:b] for a, b in spans[0]], [second[a:b] for a, b in spans[1]]) == expected


def test_tokens_that_spell_one_character_share_a_shade_and_the_stop_token_has_none():
    half, other = math.log(0.5), Token(9, b"\xe5", math.log(0.25))
    reply = Reply("m")
    for event in (
        Token(1, b"a", half, (other,)),
        Text("a"),
        Token(2, b"\xc3", half),
        Token(3, b"\xa9", half),
        Text("é"),
        Token(0, b"</s>", 0),
    ):
        reply.apply(event)
    first, second = shades(reply)
    assert (first.span, first.alternatives) == ((0, 1), (("\\xe5", pytest.approx(0.25)),))
    assert (second.span, second.probability) == ((1, 2), pytest.approx(0.25))
