"""Loaded by the ordinary path, every architecture answers exactly as in plain transformers."""

import re
from functools import cache

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.generation import (
    NATIVE_VIDEO,
    Answer,
    assistant,
    clip,
    picture,
    plain_answer,
    plain_inputs,
    request,
    system,
    user,
)
from tests.support.miniatures import ARCHITECTURES, miniature
from vlm_demo.backends.contract import Clip, Picture, PromptTurn
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.settings import load_settings

pytestmark = pytest.mark.slow

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
WIDE, TALL = picture((301, 171), seed=1), picture((130, 210), seed=2)
CONVERSATIONS = {
    "one image": [user(WIDE, "What is this?")],
    "two images": [user(WIDE, TALL, "How do they differ?")],
    "second turn": [system("Be brief."), user(WIDE, "What?"), assistant("Noise."), user("Why?")],
    "new image in a second turn": [user(WIDE, "What?"), assistant("Noise."), user(TALL, "And?")],
    "no image": [user("Hello")],
}
VIDEOS = {
    "even": [user(clip(4), "What happens?")],
    "odd, in a later turn": [user("Hi"), assistant("Hello."), user(clip(3), "What happens?")],
    "two videos": [user(clip(2), clip(2, gap_s=4, seed=20), "Compare them.")],
}


@pytest.fixture(scope="module")
def pool_on():
    pools = {}

    def pool(device):
        if device not in pools:
            pools[device] = ModelPool(Catalog.load(), load_settings(device=device, dtype="float32"))
        return pools[device]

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
@pytest.mark.parametrize("conversation", CONVERSATIONS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_pictures_give_plain_transformers_tokens(pool_on, architecture, conversation, device):
    folder, turns = miniature(architecture), CONVERSATIONS[conversation]
    assert_same(
        pool_on(device).backend(str(folder)),
        plain_miniature(folder, device),
        request(*turns, detail="high", max_tokens=8),
        [squared(turn) for turn in turns] if architecture == "llava" else turns,
    )


@on_each_device
@pytest.mark.parametrize("conversation", VIDEOS)
@pytest.mark.parametrize("architecture", NATIVE_VIDEO)
def test_videos_give_plain_transformers_tokens(pool_on, architecture, conversation, device):
    folder, turns = miniature(architecture), VIDEOS[conversation]
    ours = request(*turns, detail="high", max_tokens=8)
    assert_same(pool_on(device).backend(str(folder)), plain_miniature(folder, device), ours, turns)


@on_each_device
@pytest.mark.parametrize("architecture", [name for name in NATIVE_VIDEO if name != "smolvlm"])
def test_a_picture_with_a_video_gives_plain_transformers_tokens(pool_on, architecture, device):
    # SmolVLM2's processor cannot take both at once, so it has nothing to compare with.
    folder = miniature(architecture)
    turns = [user(clip(2), "What?"), assistant("Noise."), user(WIDE, "Is this in it?")]
    ours = request(*turns, detail="high", max_tokens=8)
    assert_same(pool_on(device).backend(str(folder)), plain_miniature(folder, device), ours, turns)


def sign(text):
    image = Image.new("RGB", (480, 320), "white")
    font = ImageFont.load_default(120)
    ImageDraw.Draw(image).text((240, 160), text, fill="black", font=font, anchor="mm")
    return image


@pytest.mark.real
@on_each_device
def test_real_smolvlm_reads_a_picture_as_plain_transformers_does(pool_on, device):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    turn = user(Picture(sign("472")), "What number is shown? Answer with the number alone.")
    backend, plain = pool_on(device).backend(name), load_plain(name, device)
    answer = assert_same(backend, plain, request(turn), [turn], size={"longest_edge": 512})
    assert "472" in answer.text


@pytest.mark.real
@on_each_device
def test_real_smolvlm2_reads_a_video_as_plain_transformers_does(pool_on, device):
    name = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    video = Clip((sign("58"), sign("58")), (0.0, 2.0), 4.0)
    turn = user(video, "What number is shown? Answer with the number alone.")
    backend, plain = pool_on(device).backend(name), load_plain(name, device)
    answer = assert_same(backend, plain, request(turn, max_tokens=10), [turn])
    assert "58" in answer.text
