import os
from dataclasses import replace
from itertools import product

import pytest

from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.bench import sides
from vlm_demo.diagnostics.bench.run import in_own_process
from vlm_demo.diagnostics.bench.sides import measure_ours, measure_plain, peak_memory
from vlm_demo.diagnostics.bench.workload import Workload, draw_page


def quiet(text):
    pass


def test_pages_are_repeatable_and_share_no_tile():
    first, second = draw_page("a"), draw_page("b")
    assert first == draw_page("a")
    for left, top in product(range(0, 1000, 250), range(0, 1500, 250)):
        box = (left, top, left + 250, top + 250)
        assert first.crop(box).tobytes() != second.crop(box).tobytes()


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """On seeded weights, with more tokens than the tokenizer knows, as at full size."""
    # Late, or the processes that import this file below would hold torch.
    from vlm_demo.diagnostics.stand_ins import MINIATURES, write_stand_in

    size, model = MINIATURES["qwen2_vl"], tmp_path_factory.mktemp("model")
    write_stand_in(replace(size, text=size.text | {"vocab_size": 20_000}), model)
    settings = Settings(device="cpu", dtype="float32")
    work = Workload(settings, str(model), "low", 3, 1, tmp_path_factory.mktemp("pages"))
    return work, measure_plain(work, "float32", quiet).scripts[0]


@pytest.mark.slow
def test_unequal_prompts_stop_the_benchmark(measured):
    work, script = measured
    longer = replace(script, prompt_tokens=9999)
    with pytest.raises(ModelError, match="plain transformers' has 9,999"):
        measure_ours(work, [longer], quiet)


@pytest.mark.slow
def test_a_page_that_is_not_new_stops_the_benchmark(measured):
    work, script = measured
    with pytest.raises(ModelError, match="new page came from the cache"):
        measure_ours(work, [script, script], quiet)


@pytest.mark.slow
def test_an_answer_that_changes_in_company_is_counted(measured, monkeypatch):
    work, script = measured
    assert measure_ours(work, [script], quiet).samples["differing"] == [0]
    ask = sides._User.ask

    def ask_with_a_fault(user, *args, **kwargs):
        answer = ask(user, *args, **kwargs)
        answer.token_ids[-1:] = [-1] if user.name == "together-3" else answer.token_ids[-1:]
        return answer

    monkeypatch.setattr(sides._User, "ask", ask_with_a_fault)
    assert measure_ours(work, [script], quiet).samples["differing"] == [1]


def _report_and_measure(report):
    report("working")
    return os.getpid(), peak_memory(os.getpid())


def _refuse(report):
    raise InputError("No.")


def _die(report):
    os._exit(9)


@pytest.mark.slow
def test_a_side_has_a_process_and_a_peak_of_its_own():
    ballast, reports = b"x" * 500_000_000, []
    pid, peak = in_own_process("Side", _report_and_measure, reports.append)
    assert pid != os.getpid()
    assert 0 < peak < len(ballast) < peak_memory(os.getpid())
    assert reports == ["Side: starting", "Side: working"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "error", "message"), [(_refuse, InputError, "No"), (_die, ModelError, "ended early")]
)
def test_a_sides_failure_reaches_the_caller(work, error, message):
    with pytest.raises(error, match=message):
        in_own_process("Side", work, quiet)
