"""A served model's family decides how it gets its pictures, and what they cost."""

import pytest
from PIL import Image

from tests.support.fake_server import Whole, pictures_in
from tests.support.hosting import answer
from tests.support.served_models import as_ollama, qwen_on_ollama
from vlm_demo.backends.contract import Picture, PromptTurn, Request
from vlm_demo.backends.families import traits_named

PAGE = Image.new("RGB", (1275, 1650), "white")
PAGE.paste("red", (0, 0, 1275, 60))
PAGE.paste("blue", (0, 1590, 1275, 1650))


def showing(*images, detail="medium"):
    return Request((PromptTurn("user", (*map(Picture, images), "What?")),), detail)


@pytest.fixture
def served(server, connect):
    def backend(name, owner="vllm"):
        row = {"id": name, "owned_by": owner, "max_model_len": 32_768}
        server.listing = Whole(200, {"data": [row]})
        return connect().backend(name)

    return backend


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("Qwen/Qwen2-VL-7B-Instruct", "Qwen2-VL"),
        ("qwen2.5vl:7b", "Qwen2.5-VL"),
        ("qwen3-vl:8b", "Qwen3-VL"),
        ("liuhaotian/llava-v1.5-13b", "LLaVA-1.5"),
        ("llava:7b-v1.5-q4_0", "LLaVA-1.5"),
        ("llava:13b", "LLaVA-NeXT"),
        ("llava-hf/llava-v1.6-mistral-7b-hf", "LLaVA-NeXT"),
        ("lmms-lab/llava-onevision-qwen2-7b-ov", "LLaVA-OneVision"),
        ("lmms-lab/LLaVA-OneVision-1.5-8B-Instruct", ""),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "SmolVLM"),
        ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "SmolVLM2"),
        ("gemma3:4b", ""),
    ],
)
def test_a_family_is_told_by_the_name(name, title):
    assert traits_named(name).title == title


@pytest.mark.parametrize(
    ("name", "counts"),  # the released processors' own
    [
        ("qwen2-vl", [144, 391, 2479]),  # the last within the budget for high detail
        ("llava-1.5", [576, 576, 576]),
        ("llava-next", [1176, 2340, 1948]),
        ("llava-onevision", [1485, 2929, 7269]),
    ],
)
def test_a_picture_costs_what_its_family_spends(served, name, counts):
    backend = served(name)
    text = backend.prepare(showing()).prompt_tokens
    pictures = (Image.new("RGB", size) for size in [(336, 336), (640, 480), (1920, 1080)])
    costs = [backend.prepare(showing(p, detail="high")).prompt_tokens - text for p in pictures]
    assert costs == pytest.approx(counts, abs=4)


def test_llava_gets_a_square_that_keeps_the_top_and_bottom(server, served):
    backend = served("llava-hf/llava-1.5-7b-hf")
    answer(backend, showing(PAGE))
    [sent] = pictures_in(server.bodies[0])
    assert sent.size == backend.prepare(showing(PAGE)).pictures[0].canvas == (336, 336)
    corners = [sent.getpixel(place) for place in [(168, 2), (168, 333), (2, 168)]]
    assert corners == [(255, 0, 0), (0, 0, 255), (122, 116, 104)]


@pytest.mark.parametrize("detail", ["low", "medium", "high"])
@pytest.mark.parametrize("size", [(640, 480), (1275, 1650), (3000, 9), (1, 1)])
def test_ollama_gets_a_size_that_it_leaves_alone(server, connect, size, detail):
    as_ollama(server, 8192)
    backend, request = connect().backend("mine"), showing(Image.new("RGB", size), detail=detail)
    answer(backend, request)
    [sent] = pictures_in(server.bodies[0])
    assert backend.spec.family == "Qwen2.5-VL"
    assert qwen_on_ollama(sent.size) == sent.size == backend.prepare(request).pictures[0].canvas


def test_an_adapter_has_its_parents_context_and_family(server, connect):
    base = {"id": "base", "root": "Qwen/Qwen2.5-VL-7B-Instruct", "max_model_len": 9000}
    adapter = {"id": "bills", "root": "/loras/bills", "parent": "base", "max_model_len": None}
    server.listing = Whole(200, {"data": [base, adapter]})
    pool = connect()
    spec = pool.backend("bills").spec
    assert (spec.context_tokens, spec.family) == (9000, "Qwen2.5-VL")
    assert pool.resolve("bills").family == "Qwen2.5-VL"


def test_vllm_tiles_each_page_for_onevision_itself(server, served):
    answer(served("llava-onevision"), showing(PAGE, PAGE))
    assert [sent.size for sent in pictures_in(server.bodies[0])] == [(594, 768)] * 2


def test_sglang_gets_onevisions_tiles_as_pictures_and_is_told_that_there_are_several(
    server, served
):
    backend, request = served("llava-onevision", "sglang"), showing(PAGE, PAGE)
    answer(backend, request)
    sent = pictures_in(server.bodies[0])
    assert len(sent) == 2 * (1 + 4) and all(max(tile.size) == 384 for tile in sent)
    assert (sent[1].getpixel((9, 2)), sent[4].getpixel((9, 381))) == ((255, 0, 0), (0, 0, 255))
    assert server.bodies[0]["messages"][0]["content"][0]["modalities"] == "multi-images"
    assert backend.prepare(request).prompt_tokens == pytest.approx(10 * 730, rel=0.01)
    answer(backend, showing(PAGE))
    assert len(pictures_in(server.bodies[1])) == 1
