import math

import pytest

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.core.options import Sampling


@pytest.mark.parametrize(
    ("field", "name", "good", "bad"),
    [
        ("temperature", "temperature", [0, 2], [-0.1, 2.1]),
        ("top_p", "Top-p", [0, 1], [-0.1, 1.1]),
        ("top_k", "Top-k", [0, 10**6], [-1, 1.5]),
        ("presence_penalty", "presence penalty", [-2, 2], [-2.1, 2.1]),
        ("frequency_penalty", "frequency penalty", [-2, 2], [-2.1, 2.1]),
        ("repetition_penalty", "repetition penalty", [None, 0.1, 10], [0, -1, 11]),
    ],
)
def test_a_number_out_of_range_is_refused_by_name(field, name, good, bad):
    for value in good:
        Sampling(**{field: value}).check(Limits())
    for value in (*bad, math.nan, math.inf):
        with pytest.raises(InputError, match=name):
            Sampling(**{field: value}).check(Limits())


@pytest.mark.parametrize(
    ("sampling", "cause"),
    [
        (Sampling(stop=("a", "")), "stop string must have"),
        (Sampling(stop=("a" * 1001,)), "stop string must have"),
        (Sampling(stop=("a",) * 17), "at most 16 stop"),
        (Sampling(json_schema="{}", regex="a"), "not both"),
        (Sampling(regex="a" * 101), "regex has 101 characters"),
        (Sampling(json_schema=" " * 101), "schema has 101 characters"),
    ],
)
def test_unusable_texts_are_refused(sampling, cause):
    with pytest.raises(InputError, match=cause):
        sampling.check(Limits(message_chars=100))
