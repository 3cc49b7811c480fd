"""Pictures and videos of any shape reach the model, and `prepare` foresees how."""

import math
import random
from itertools import cycle

import pytest
from PIL import Image

from tests.support.generation import (
    NATIVE_VIDEO,
    assistant,
    clip,
    family_of,
    model_of,
    new_family,
    noise,
    picture,
    plain_answer,
    plain_inputs,
    request,
    run,
    user,
)
from tests.support.miniatures import ARCHITECTURES
from vlm_demo.backends.contract import Clip, Picture
from vlm_demo.backends.families.sizing import padded
from vlm_demo.core.options import DETAILS

AWKWARD = {(1, 1): "low", (31, 639): "high", (230, 5140): "low", (20000, 3): "medium"}


class Unreadable:
    """A picture of which only the size can be known."""

    def __init__(self, *size):
        self.size = size


def prepare(architecture, size, detail):
    question = request(user(Picture(Unreadable(*size)), "?"), detail=detail)
    return family_of(architecture).prepare(question)


def assert_count_is_real(architecture, question):
    """The model raises unless its placeholders match the features of the real pixels."""
    family, lengths = family_of(architecture), []
    embedding = model_of(architecture).get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].numel())):
        answer = run(architecture, question)
    prepared = family.prepare(question)
    assert prepared.prompt_tokens == lengths[0] == answer.done.usage.prompt_tokens
    return prepared


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture", [*ARCHITECTURES, "internvl", "glm4v", "mistral3", "mllama"]
)
def test_any_shape_is_answered_with_the_count_foreseen(architecture):
    for size, detail in AWKWARD.items():
        question = request(user(picture(size), "?"), detail=detail, max_tokens=1)
        [shape] = assert_count_is_real(architecture, question).pictures
        assert min(shape.canvas) >= 10
        assert max(shape.canvas) <= 16_384
        assert shape.draw(noise((9, 9))).size == shape.canvas


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "detail"), list(zip(ARCHITECTURES, cycle(DETAILS), strict=False))
)
def test_videos_and_pictures_mix_with_the_count_foreseen(architecture, detail):
    question = request(
        user("a", picture((31, 639)), "b", picture(), "c", clip(1, (1, 1)), "?"),
        assistant("Yes."),
        user(clip(3, (960, 540)), clip(2, (2000, 3)), "And these?"),
        detail=detail,
        max_tokens=1,
    )
    assert len(assert_count_is_real(architecture, question).pictures) == 8


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "llava"])
def test_token_ids_are_the_processors_own_for_random_sizes(architecture):
    family, sizes = family_of(architecture), random.Random(1)
    for _ in range(3):
        size, detail = (sizes.randint(40, 1200), sizes.randint(40, 1200)), sizes.choice(DETAILS)
        prompt = family.prompt(request(user(picture(size), "?"), detail=detail))
        layout = prompt.views[0].layout
        [given] = prompt.views[0].drawn()
        options = {"size": layout.options["size"]} if "size" in layout.options else {}
        plain = plain_inputs(family.processor, [user(Picture(given), "?")], **options)
        assert prompt.token_ids == plain["input_ids"][0].tolist(), (size, detail)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_preparing_reads_no_pixels(architecture):
    video = Clip((Unreadable(1920, 1080),) * 3, (0.0, 1.0, 2.0), 3.0)
    prepared = family_of(architecture).prepare(request(user(Picture(Unreadable(9, 7)), video)))
    assert len(prepared.pictures) == 4


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "llava"])
def test_a_photo_is_scaled_to_a_budget_that_grows_with_detail(architecture):
    low, medium, high = (prepare(architecture, (4032, 3024), detail) for detail in DETAILS)
    assert low.prompt_tokens < medium.prompt_tokens < high.prompt_tokens
    assert low.pictures[0].size < medium.pictures[0].size < high.pictures[0].size < (4032, 3024)


def test_qwen_is_bounded_even_when_its_checkpoint_is_not():
    assert prepare("qwen2_vl", (4032, 3024), "high").pictures[0].canvas == (1624, 1204)


@pytest.mark.parametrize("size", [(4032, 3024), (640, 480), (31, 639)])
def test_a_qwen_checkpoints_own_tighter_limit_holds(size):
    def tighten(processor):
        processor.image_processor.size.longest_edge = 56 * 56

    family, turn = new_family("qwen2_vl", change=tighten), user(picture(size), "?")
    answer = run("qwen2_vl", request(turn), family=family)
    plain = plain_inputs(family.processor, [turn])
    assert answer.ids == plain_answer(model_of("qwen2_vl"), plain, 6)[0]
    assert family.details == ("low",)


@pytest.mark.parametrize("architecture", NATIVE_VIDEO)
def test_a_tiny_frame_keeps_its_colour(architecture):
    def logprobs(side):
        video = Clip((Image.new("RGB", (side, side), "red"),), (0.0,), 1.0)
        return run(architecture, request(user(video, "?"), max_tokens=1)).logprobs

    assert logprobs(3) == pytest.approx(logprobs(6), abs=1e-4)


def test_only_a_picture_over_the_budget_is_redrawn():
    small, large = picture((301, 171)), picture((900, 700))
    views = family_of("qwen2_vl").prompt(request(user(small, large))).views
    assert views[0].drawn()[0] is small.image
    assert views[1].drawn()[0].size == (504, 392)


@pytest.mark.parametrize(
    ("architecture", "detail"), list(zip(ARCHITECTURES, cycle(DETAILS), strict=False))
)
def test_a_page_among_several_is_as_large_as_alone(architecture, detail):
    page = Picture(Unreadable(1275, 1650))
    alone, three = (
        family_of(architecture).prepare(request(user(*[page] * count, "?"), detail=detail))
        for count in (1, 3)
    )
    assert three.pictures == alone.pictures * 3


def test_llava_sees_a_whole_page_on_a_square():
    [shape] = prepare("llava", (600, 1200), "high").pictures
    assert (shape.size, shape.canvas) == ((168, 336), (336, 336))


@pytest.mark.parametrize("architecture", ["idefics3", "smolvlm"])
def test_smolvlm_details_are_longest_sides(architecture):
    sides = [prepare(architecture, (800, 600), detail).pictures[0].size[0] for detail in DETAILS]
    assert sides == [512, 1024, 2048]


@pytest.mark.parametrize("architecture", ["idefics3", "smolvlm"])
def test_smolvlm_reads_each_frame_as_one_tile_even_beside_a_picture(architecture):
    family = family_of(architecture)
    question = request(user(picture((800, 800)), clip(3, (1280, 720))), detail="medium")
    tile_tokens = family.prompt(question).token_ids.count(family.config.image_token_id)
    assert tile_tokens == (5 + 3) * family.processor.image_seq_len
    assert [shape.size for shape in family.prepare(question).pictures[1:]] == [(512, 288)] * 3


@pytest.mark.parametrize("architecture", ["qwen2_vl", "qwen3_vl"])
def test_a_frame_gets_a_smaller_budget_than_a_picture(architecture):
    question = request(user(picture((1920, 1080)), clip(2, (1920, 1080))), detail="medium")
    still, frame, _ = family_of(architecture).prepare(question).pictures
    assert math.prod(frame.canvas) < math.prod(still.canvas) / 2


@pytest.mark.parametrize("size", [(690, 15420), (20000, 3), (14000, 15000), (1, 65000)])
def test_padding_never_makes_a_huge_canvas(size):
    assert math.prod(padded(size, max_aspect=1).canvas) <= 4096**2


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_video_is_native_or_else_timed_pictures(architecture):
    family = family_of(architecture)
    prompt = family.prompt(request(user(clip(3, gap_s=2.5), "?")))
    if architecture in NATIVE_VIDEO:
        assert [view.kind for view in prompt.views] == ["video"]
    else:
        times = [prompt.text.index(f"Frame at {time} s:<image>") for time in ("0.0", "2.5", "5.0")]
        assert times == sorted(times)


@pytest.mark.parametrize(
    ("architecture", "times"),
    [
        ("qwen3_vl", ["<35.5 seconds>", "<200.0 seconds>"]),  # the middle of each pair
        ("smolvlm", ["0:04:00", "from 00:01:", "from 01:10:", "from 03:20:"]),
    ],
)
def test_frames_keep_their_true_times(architecture, times):
    family = family_of(architecture)
    video = Clip(clip(3).frames, (1.0, 70.0, 200.0), 240.0)
    text = family.processor.decode(family.prompt(request(user(video))).token_ids)
    assert [time for time in times if time in text] == times
