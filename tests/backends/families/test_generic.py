"""Models with no code of their own. test_reference_parity.py holds them to plain transformers."""

import json
import math
import threading
from dataclasses import replace

import pytest
import torch
import transformers as tf
from PIL import Image

from tests.support.generation import (
    assistant,
    clip,
    family_of,
    model_of,
    new_family,
    picture,
    request,
    run,
    system,
    user,
)
from tests.support.miniatures import GENERIC
from vlm_demo.backends.checkpoints.loading import layers_in
from vlm_demo.backends.contract import Clip, Picture
from vlm_demo.backends.families.base import Traits
from vlm_demo.backends.families.generic import Generic
from vlm_demo.core.errors import InputError, UnusableModelError
from vlm_demo.core.options import DETAILS
from vlm_demo.diagnostics.stand_ins import byte_tokenizer, chatml, in_order

PAGE = (1275, 1650)
SCHEMA = {
    "type": "object",
    "properties": {"paid": {"type": "boolean"}, "kind": {"enum": ["bill", "note"]}},
    "required": ["paid", "kind"],
    "additionalProperties": False,
}


def prepare(family, size, detail):
    return family.prepare(request(user(Picture(Image.new("1", size)), "?"), detail=detail))


@pytest.mark.parametrize("architecture", GENERIC)
def test_typed_control_tokens_stay_text(architecture):
    family = family_of(architecture)
    tokenizer = family.processor.tokenizer
    markers = ("think", "box", "ref", "tool_call", "\n")
    tokens = {
        t: i for t, i in tokenizer.get_added_vocab().items() if not any(m in t for m in markers)
    }

    def token_ids(text):
        turns = system(text), user(picture(), text), assistant(text), user(text)
        return family.prompt(request(*turns)).token_ids

    typed, harmless = token_ids("".join(tokens)), token_ids("Hello")
    controls = set(tokens.values())
    assert [i for i in typed if i in controls] == [i for i in harmless if i in controls]
    assert tokenizer.decode(typed).replace("\u200b", "").count("".join(tokens)) == 4


@pytest.mark.parametrize("architecture", ["qwen3_5", "glm4v", "mistral3", "lfm2_vl", "internvl"])
def test_a_photo_keeps_within_the_budget_of_each_detail(architecture):
    def full_size_tiles(processor):
        processor.image_seq_length = 256

    family = new_family(architecture, change=full_size_tiles)
    low, medium, high = (prepare(family, (4032, 3024), d).prompt_tokens for d in DETAILS)
    assert 200 < low <= medium < high
    assert low < 350 and medium < 1350
    # InternVL's own twelve tiles and thumbnail are limit enough.
    assert high // 256 == 13 if architecture == "internvl" else high < 2650


def test_a_processor_that_enlarges_every_picture_gets_fewer_tiles():
    processor = tf.PerceptionLMProcessor(
        tf.PerceptionLMVideoProcessor(),
        tf.PerceptionLMImageProcessor(),
        byte_tokenizer([], image_token="<|image|>", video_token="<|video|>"),
        patch_size=14,
        chat_template=chatml(in_order(image="<|image|>")),
    )
    config = tf.LlavaConfig(image_token_index=processor.image_token_id)
    family = Generic(Traits("perception_lm"), processor, config, 4096)
    low, medium, high = (prepare(family, PAGE, d).prompt_tokens for d in DETAILS)
    assert low < 600 < medium < 1350 < high < 2650  # it never has less than a tile and a thumbnail
    prompt = family.prompt(request(user(picture(), "?")))
    inputs = family.model_inputs(model_of("llava"), prompt, ())
    assert inputs["input_ids"].tolist() == [prompt.token_ids]


def test_a_page_that_only_a_square_makes_cheaper_is_padded_and_not_stretched():
    family = new_family("internvl", change=lambda p: setattr(p, "image_seq_length", 256))
    [shape] = prepare(family, PAGE, "medium").pictures
    assert shape.canvas == (896, 896)
    assert shape.size == pytest.approx((896 * PAGE[0] / PAGE[1], 896), abs=1)


@pytest.mark.parametrize(
    ("architecture", "size", "seen"),
    [
        ("gemma3", PAGE, (896, 896)),
        ("qwen3_5", (650, 470), (640, 480)),
        ("mllama", PAGE, (865, 1120)),
        ("internvl", (896, 896), (896, 896)),  # only its thumbnail is scaled
        ("llava_next_video", PAGE, (520, 672)),
    ],
)
def test_what_the_model_saw_is_what_the_processor_made(architecture, size, seen):
    [shape] = prepare(family_of(architecture), size, "high").pictures
    assert shape.size == shape.canvas == seen


def test_a_centre_crop_shows_in_what_the_model_saw():
    [frame] = family_of("llava_next_video").prepare(request(user(clip(1, (640, 320))))).pictures
    assert (frame.size, frame.canvas) == ((672, 336), (336, 336))


def test_a_processor_that_looks_at_pixels_is_counted_too(monkeypatch):
    family = new_family("mistral3")
    resize = family.processor.image_processor.resize

    def looking(self, image, *args, **options):
        int(image.max())
        return resize(image, *args, **options)

    monkeypatch.setattr(type(family.processor.image_processor), "resize", looking)
    found = prepare(family, (300, 200), "low")
    monkeypatch.undo()
    assert found == prepare(family_of("mistral3"), (300, 200), "low")


def test_a_video_keeps_within_its_budget_from_one_frame_up():
    family = family_of("qwen3_5")
    for count in (1, 8):
        video = Clip((Image.new("1", (1920, 1080)),) * count, tuple(range(count)), count)
        tokens = family.prepare(request(user(video, "?"), detail="medium")).prompt_tokens
        assert 100 < tokens / math.ceil(count / 2) < 300


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5", "mllama", "t5gemma2", "florence2"])
def test_a_schema_is_enforced(architecture):
    asked = request(user(picture(), "?"), max_tokens=60, json_schema=json.dumps(SCHEMA))
    answer = run(architecture, asked)
    assert answer.done.finish_reason == "stop"
    assert json.loads(answer.text).keys() == {"paid", "kind"}


def test_a_model_does_not_think_ahead_of_a_pattern_or_a_started_answer():
    family, asked = family_of("qwen3_5"), request(user("Why?"))
    assert family.prepare(asked).prompt.endswith("<think>\n")
    assert family.prepare(request(user("Why?"), regex="a+")).prompt.endswith("</think>\n\n")
    assert family.prepare(replace(asked, answer_prefix="As")).prompt.endswith("</think>\n\nAs")


@pytest.mark.parametrize("architecture", ["mllama", "t5gemma2"])
def test_stop_interrupts_the_reading_of_a_picture(architecture):
    cancelled = threading.Event()
    model = model_of(architecture)
    tower = next(module for name, module in model.named_modules() if "vision" in name)
    with layers_in(tower)[0].register_forward_hook(lambda *_: cancelled.set()):
        answer = run(architecture, request(user(picture(), "?")), cancelled=cancelled)
    assert (answer.done.finish_reason, answer.ids) == ("cancelled", [])


def test_a_system_prompt_takes_the_form_and_the_place_that_the_template_allows():
    family, brief = family_of("mllama"), system("Be brief.")
    assert (
        "system<|end_header_id|>\n\nBe brief.<|eot"
        in family.prepare(request(brief, user("?"))).prompt
    )
    folded = family.prepare(request(brief, user(picture(), "?"))).prompt
    assert "user<|end_header_id|>\n\nBe brief.\n\n<|image|>?" in folded


@pytest.mark.parametrize(
    ("architecture", "asked", "reason"),
    [
        ("gemma3", request(user(clip(2), "?")), "gemma3 models take no video"),
        ("t5gemma2", replace(request(user("?")), answer_prefix="A"), "t5gemma2 cannot continue"),
        ("florence2", request(user(picture(), picture(), "?")), "processor of florence2 refuses"),
    ],
)
def test_what_a_model_cannot_do_is_refused_by_name(architecture, asked, reason):
    with pytest.raises(InputError, match=reason):
        family_of(architecture).prepare(asked)


def test_a_template_that_loses_pictures_is_refused():
    def lose(processor):
        processor.chat_template = processor.chat_template.replace("[IMG]", "")

    with pytest.raises(UnusableModelError, match="no chat template that places pictures"):
        new_family("mistral3", change=lose)


@pytest.mark.parametrize("architecture", ["internvl", "mistral3", "llava_next_video"])
def test_views_encoded_apart_are_what_the_model_makes_of_them_together(architecture):
    family, model = family_of(architecture), model_of(architecture)
    video = [clip(2)] if family.takes_video else []
    prompt = family.prompt(request(user(picture(), *video, picture((90, 200), 1), "?")))
    given = []
    hook = model.get_decoder().register_forward_pre_hook(
        lambda _, __, named: given.append(named["inputs_embeds"][0]), with_kwargs=True
    )
    with hook, torch.no_grad():
        model(**family.model_inputs(model, prompt, ()))
        for view, places in zip(prompt.views, family.places(prompt), strict=True):
            torch.testing.assert_close(family.encode(model, view).embeddings, given[0][places])
    assert family.encodes_views
