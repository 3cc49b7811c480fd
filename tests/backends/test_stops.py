import random

import pytest

from vlm_demo.backends.stream import StopFinder


@pytest.mark.parametrize(
    ("stops", "pieces", "shown", "stopped"),
    [
        ([], ["a", "b"], ["a", "b", ""], False),
        (["END"], ["xE", "N", "Dy", "z"], ["x", "", "", "", ""], True),
        (["END"], ["xE", "N", "y"], ["x", "", "ENy", ""], False),
        (["END"], ["xEN"], ["x", "EN"], False),
        (["aab"], ["a", "a", "a", "b"], ["", "", "a", "", ""], True),
        (["abcd", "bc"], ["abcd"], ["a", ""], True),
        (["b", "ab"], ["xab"], ["x", ""], True),
    ],
)
def test_only_certain_text_is_shown(stops, pieces, shown, stopped):
    finder = StopFinder(stops)
    assert [*map(finder.feed, pieces), finder.flush()] == shown
    assert finder.stopped == stopped


def test_the_answer_does_not_depend_on_how_it_is_split():
    chance = random.Random(0)

    def word(most):
        return "".join(chance.choices("ab🙂", k=chance.randint(1, most)))

    def shown(stops, pieces):
        finder = StopFinder(stops)
        return "".join(map(finder.feed, pieces)) + finder.flush()

    for _ in range(500):
        stops, pieces = [word(5), word(5)], [word(3) for _ in range(6)]
        whole = "".join(pieces)
        answer = shown(stops, pieces)
        assert answer == shown(stops, [whole]) == shown(stops, whole)
        assert not any(stop in answer for stop in stops)
        assert answer == whole or whole.startswith(tuple(answer + stop for stop in stops))
