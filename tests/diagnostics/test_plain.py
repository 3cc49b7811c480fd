from contextlib import closing

import pytest

from tests.support.generation import Answer, assistant, noise, request, user
from tests.support.miniatures import miniature
from vlm_demo.backends.contract import Picture
from vlm_demo.backends.progress import Progress
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.plain import PlainModel

PAGE = noise((1275, 1650))


def plain_model(architecture):
    progress = Progress(str(miniature(architecture)), lambda _: None)
    return closing(PlainModel(Settings(device="cpu"), "float32", progress))


@pytest.mark.parametrize("architecture", ["idefics3", "qwen2_vl", "llava"])
def test_the_yardstick_has_our_prompt_and_answer_at_each_detail(architecture, make_pool):
    backend = make_pool(dtype="float32", engine="reference").backend(str(miniature(architecture)))
    turns = user(Picture(PAGE), "What?"), assistant("This."), user("Why?")
    with plain_model(architecture) as model:
        for detail in ("low", "medium"):
            plain = model.answer(PAGE, ["What?", "This.", "Why?"], detail, 5)
            ours = Answer(list(backend.stream(request(*turns, detail=detail, max_tokens=5))))
            assert plain.prompt_tokens == ours.done.usage.prompt_tokens
            assert list(plain.token_ids) == ours.ids
            assert len(plain.token_times_s) == 5


def test_a_failure_reaches_the_reader_instead_of_hanging_it():
    with plain_model("idefics3") as model, pytest.raises(ValueError, match="max_new_tokens"):
        model.answer(PAGE, ["What?"], "low", 0)
