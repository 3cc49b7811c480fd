"""Loaded by the ordinary path, every architecture answers exactly as in plain transformers."""

import re
from functools import cache

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.generation import (
    GENERIC_VIDEO,
    NATIVE_VIDEO,
    Answer,
    assistant,
    clip,
    picture,
    plain_answer,
    plain_inputs,
    request,
    run,
    system,
    user,
)
from tests.support.miniatures import ARCHITECTURES, GENERIC, miniature
from vlm_demo.backends.contract import Clip, Picture, PromptTurn
from vlm_demo.backends.families import Generic, Traits, family_class
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.settings import load_settings

pytestmark = pytest.mark.slow

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
WIDE, TALL = picture((301, 171), seed=1), picture((130, 210), seed=2)
ONE_PICTURE = [user(WIDE, "What is this?")]
FOLLOW_UP = [*ONE_PICTURE, assistant("Noise."), user("Why?")]
SEVERAL = [system("Be brief."), user(WIDE, TALL, "Same?"), assistant("No."), user(TALL, "And?")]
NO_PICTURE = [user("Hello")]


@pytest.fixture(scope="module")
def pool_on():
    pools = {}

    def pool(device, architecture=None):
        # The engine's tests hold it to the reference, but only for the tuned families.
        key = device, "auto" if architecture in GENERIC else "reference"
        if key not in pools:
            settings = load_settings(device=device, engine=key[1], dtype="float32")
            pools[key] = ModelPool(Catalog.load(), settings)
        return pools[key]

    yield pool
    for opened in pools.values():
        opened.close()


def load_plain(source, device):
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    return AutoProcessor.from_pretrained(source), model.to(device)


plain_miniature = cache(load_plain)


def assert_same(backend, plain, ours, plain_turns, **options):
    processor, model = plain
    inputs = plain_inputs(processor, plain_turns, **options)
    if len(inputs.get("batch_num_images", ())) == 1:
        inputs = each_tiled(processor, plain_turns, inputs)
    ids, logprobs = plain_answer(model, inputs, ours.sampling.max_tokens)
    answer = Answer(list(backend.stream(ours)))

    assert answer.ids == ids
    assert answer.logprobs == pytest.approx(
        logprobs, abs=2e-4 if model.device.type == "cpu" else 2e-3
    )
    assert answer.text == processor.decode(ids, skip_special_tokens=True)
    assert backend.prepare(ours).prompt_tokens == inputs["input_ids"].shape[1]
    assert answer.done.usage.prompt_tokens == inputs["input_ids"].shape[1]
    return answer


def each_tiled(processor, turns, grouped):
    """OneVision's processor tiles pictures given as a flat list, but not those of a group."""
    images = [part.image for turn in turns for part in turn.parts if isinstance(part, Picture)]
    if len(images) == 1:
        return grouped
    text = re.sub("(<image>)+", "<image>", processor.decode(grouped["input_ids"][0]))
    return processor(text=text, images=images, return_tensors="pt")


def squared(turn):
    """LLaVA-1.5's own code pads each picture to a square of CLIP's mean colour."""

    def pad(image):
        side = max(image.size)
        square = Image.new("RGB", (side, side), (122, 116, 104))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return Picture(square)

    return PromptTurn(
        turn.role, tuple(p if isinstance(p, str) else pad(p.image) for p in turn.parts)
    )


@on_each_device
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *GENERIC])
def test_pictures_give_plain_transformers_tokens(pool_on, architecture, device):
    folder = miniature(architecture)
    backend = pool_on(device, architecture).backend(str(folder))
    plain = plain_miniature(folder, device)
    several = {"mllama": [SEVERAL[1:]], "florence2": []}.get(architecture, [SEVERAL])
    for turns in (ONE_PICTURE, FOLLOW_UP, *several, NO_PICTURE):
        plain_turns = [squared(turn) for turn in turns] if architecture == "llava" else turns
        if architecture in ("idefics3", "smolvlm") and turns is not ONE_PICTURE:  # fewer tiles
            ours, options = request(*turns, max_tokens=4), {"size": {"longest_edge": 512}}
        else:
            ours, options = request(*turns, detail="high", max_tokens=4), {}
        assert_same(backend, plain, ours, plain_turns, **options)


@on_each_device
@pytest.mark.parametrize("architecture", [*NATIVE_VIDEO, *GENERIC_VIDEO])
def test_videos_give_plain_transformers_tokens(pool_on, architecture, device):
    folder = miniature(architecture)
    backend = pool_on(device, architecture).backend(str(folder))
    plain = plain_miniature(folder, device)
    conversations = [
        [user("Hi"), assistant("Hello."), user(clip(3), "What happens?")],
        [user(clip(2), clip(2, gap_s=4, seed=20), "Compare them.")],
    ]
    if architecture not in ("smolvlm", "glm4v"):  # plain transformers cannot take both at once
        conversations.append([user(clip(4), "What?"), assistant("Noise."), user(WIDE, "In it?")])
    for turns in conversations:
        assert_same(backend, plain, request(*turns, detail="high", max_tokens=4), turns)


def sign(text):
    image = Image.new("RGB", (480, 320), "white")
    font = ImageFont.load_default(120)
    ImageDraw.Draw(image).text((240, 160), text, fill="black", font=font, anchor="mm")
    return image


@pytest.mark.real
@on_each_device
def test_real_smolvlm_reads_a_picture_as_plain_transformers_does_even_untuned(device):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    turn = user(Picture(sign("472")), "What number is shown? Answer with the number alone.")
    processor, model = load_plain(name, device)
    processor.image_processor.size.longest_edge = 512
    inputs = plain_inputs(processor, [turn])
    tuned = family_class(model.config.to_dict(), name)(processor, model.config, 8192)
    assert tuned.prompt(request(turn)).token_ids == inputs["input_ids"][0].tolist()
    generic = Generic(Traits("idefics3"), processor, model.config, 8192)
    answer = run(name, request(turn), model, generic)
    assert answer.ids == plain_answer(model, inputs, 6)[0]
    assert "472" in answer.text


@pytest.mark.real
@on_each_device
def test_real_smolvlm2_reads_a_video_from_its_processors_own_prompt(pool_on, device):
    name = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    video = Clip((sign("58"),), (2.0,), 4.0)
    turn = user(video, "What number is shown? Answer with the number alone.")
    answer = Answer(list(pool_on(device).backend(name).stream(request(turn, max_tokens=10))))
    plain = plain_inputs(AutoProcessor.from_pretrained(name), [turn])
    assert answer.done.usage.prompt_tokens == plain["input_ids"].shape[1]
    assert "58" in answer.text
