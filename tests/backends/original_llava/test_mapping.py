"""The same weights give the same logits in the authors' layout as in transformers' own."""

from itertools import cycle

import pytest
import torch
import transformers as tf
from PIL import Image

from tests.support.generation import Answer, clip, noise, request, user
from tests.support.original_llava import (
    ANYRES,
    MEAN,
    STD,
    TILE,
    TWIN_PLACEHOLDER,
    save_original,
)
from vlm_demo.backends.checkpoints.loading import LoadPlan, load_model
from vlm_demo.backends.contract import Picture
from vlm_demo.backends.families import family_class
from vlm_demo.backends.local.machine.hardware import GB, SDPA, Choice
from vlm_demo.backends.local.machine.placement import Placement
from vlm_demo.backends.original_llava.mapping import describe
from vlm_demo.backends.progress import Progress
from vlm_demo.core.events import Token

PICTURE = noise((190, 100))
SQUARE = {"height": TILE, "width": TILE}
UP_TO_3X3 = [[TILE * h, TILE * w] for w in (1, 2, 3) for h in (1, 2, 3)]
QWEN = {"language": "qwen2", "tokenizer": "qwen", "spare_rows": 8}


def tiled(grids, model_type="llava_next", **more):
    return {"model_type": model_type, "image_grid_pinpoints": grids, **more}


ONEVISION = QWEN | {
    **ANYRES,
    "image_aspect_ratio": "anyres_max_2",
    "image_grid_pinpoints": "(1x1),...,(3x3)",
    "architectures": ["LlavaQwenForCausalLM"],
    "mm_spatial_pool_mode": "bilinear",
    "siglip": True,
    "stored": True,
    "twin": tiled(UP_TO_3X3, "llava_onevision", vision_aspect_ratio="anyres_max_2"),
}
VARIANTS = {
    "1.5, in sharded bin files with a whole CLIP elsewhere": {"files": "bin", "shards": 2},
    "Llama 3 with a range of grids and a tower of its own": {
        **ANYRES,
        "model_type": "llava_llama",
        "tokenizer": "llama3",
        "added": ["<thoughts>", "</thoughts>"],
        "stored": True,
        "shards": 3,
        "image_grid_pinpoints": "(1x1),...,(3x3)",
        "mm_vision_select_layer": -1,
        "twin": tiled(UP_TO_3X3, vision_feature_layer=-1),
    },
    "Mistral with grids listed width first": {
        **ANYRES,
        "model_type": "llava_mistral",
        "language": "mistral",
        "tokenizer": "sentencepiece-legacy",
        "image_grid_pinpoints": [[3 * TILE, TILE], [TILE, 2 * TILE]],
        "twin": tiled([[TILE, 3 * TILE], [2 * TILE, TILE]]),
    },
    "a vision-only tower elsewhere": {"whole_tower": False},
    "a tower stored in one bin file": {"stored": True, "files": "bin"},
    "a linear projector, which is the default": {"mm_projector_type": None},
    "square pictures": {"image_aspect_ratio": "square"},
    "the class token kept, from the first layer": {
        "mm_vision_select_feature": "cls_patch",
        "mm_vision_select_layer": 1,
        "twin": {"vision_feature_select_strategy": "full", "vision_feature_layer": 1},
    },
    "brackets around pictures": {"mm_use_im_start_end": True, "spare_rows": 3},
    "tied embeddings that must grow": {"tie_word_embeddings": True},
    "a config with no vocabulary size": {"vocab_size": None},
    "Qwen with a whole SigLIP elsewhere": QWEN | {"model_type": "llava_qwen2", "siglip": True},
    "Qwen with tiles and SigLIP": {
        **QWEN,
        **ANYRES,
        "model_type": "llava_qwen",
        "architectures": None,
        "siglip": True,
        "image_grid_pinpoints": "(2x1),(1x2)",
        "twin": tiled([[TILE, 2 * TILE], [2 * TILE, TILE]]),
    },
    "OneVision": ONEVISION,
    "OneVision's tiling with CLIP": ONEVISION | {"siglip": False},
}
# The engines take turns: the mapping is the same for both.
CASES = [
    pytest.param(variant, engine, id=title)
    for (title, variant), engine in zip(VARIANTS.items(), cycle(["reference", "fast"]))
]


def prompt_for_twin(folder, asked):
    """The prompt's ids, which the conversation tests check, with the twin's placeholder."""
    mapped = describe(folder, "tiny")
    family = family_class(mapped.recipe.config, "tiny")(mapped.processor, mapped.config, 2048)
    placeholder = mapped.config.image_token_id
    return [TWIN_PLACEHOLDER if n == placeholder else n for n in family.prompt(asked).token_ids]


def pixels_for(twin):
    settings = {"image_mean": MEAN, "image_std": STD, "size": SQUARE, "crop_size": SQUARE}
    if grids := getattr(twin.config, "image_grid_pinpoints", None):
        tiler = tf.LlavaNextImageProcessor(image_grid_pinpoints=grids, **settings)
        return tiler([PICTURE], return_tensors="pt")
    padded = Image.new("RGB", (190, 190), tuple(int(255 * mean) for mean in MEAN))
    padded.paste(PICTURE, (0, 45))
    return tf.CLIPImageProcessor(**settings)([padded], return_tensors="pt")


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("variant", "engine"), CASES)
def test_the_logits_are_those_of_the_same_weights_in_transformers_layout(
    variant, engine, tmp_path, make_pool
):
    original = save_original(tmp_path / "files", **variant)
    before = contents(tmp_path)
    asked = request(user(Picture(PICTURE), "What is this?"), detail="high", top_logprobs=5)
    backend = make_pool(dtype="float32", engine=engine).backend(str(original.folder))
    answer = Answer(list(backend.stream(asked)))

    prompt = prompt_for_twin(original.folder, asked)
    twin = original.twin
    with torch.no_grad():
        ids = torch.tensor([prompt + answer.ids[:-1]])
        logits = twin(input_ids=ids, **pixels_for(twin)).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1).topk(5)
    steps = [token.alternatives for token in answer.of(Token)]
    assert [[token.id for token in step] for step in steps] == expected.indices.tolist()
    found = torch.tensor([[token.logprob for token in step] for step in steps])
    torch.testing.assert_close(found, expected.values, rtol=0, atol=1e-4)
    assert contents(tmp_path) == before


def load(folder, dtype="float32"):
    plan = LoadPlan(Placement({"cpu": GB}, 0), dtype, Choice(SDPA))
    return load_model(folder, plan, Progress("tiny", lambda _: None)).model


@pytest.mark.parametrize("tied", [False, True])
def test_a_placeholder_gets_an_embedding_and_no_logit(tmp_path, tied):
    original = save_original(tmp_path, tie_word_embeddings=tied, mm_projector_type="linear")
    model = load(original.folder, "bfloat16")
    rows = original.twin.lm_head.out_features
    assert type(model) is tf.LlavaForConditionalGeneration
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert model.config.image_token_id == rows
    assert len(model.get_input_embeddings().weight) == rows + 1
    assert torch.equal(model.lm_head.weight, original.twin.lm_head.weight.bfloat16())


@pytest.mark.slow
@pytest.mark.parametrize(("whose", "engine"), [("request", "reference"), ("checkpoint", "fast")])
def test_a_repetition_penalty_skips_a_placeholder_that_has_no_logit(
    tmp_path, make_pool, whose, engine
):
    folder, penalty = save_original(tmp_path).folder, 5.0
    if whose == "checkpoint":
        (folder / "generation_config.json").write_text(f'{{"repetition_penalty": {penalty}}}')
    sampling = {"repetition_penalty": penalty} if whose == "request" else {}
    asked = request(user(Picture(PICTURE), "What is this?"), max_tokens=12, **sampling)
    pool = make_pool(dtype="float32", engine=engine, probe=True)
    answer = Answer(list(pool.backend(str(folder)).stream(asked)))
    assert pool.status(str(folder)).engine == engine

    model, mapped = load(folder), describe(folder, "tiny")
    family = family_class(mapped.recipe.config, "tiny")(mapped.processor, mapped.config, 2048)
    prompt = family.prompt(asked).token_ids
    ids = torch.tensor(prompt + answer.ids[:-1])
    with torch.no_grad():
        steps = model(input_ids=ids[None], **pixels_for(model)).logits[0, len(prompt) - 1 :]
    assert max(prompt) >= steps.shape[1] and steps.argmax(-1).tolist() != answer.ids
    for length, (logits, chosen) in enumerate(zip(steps, answer.ids, strict=True), len(prompt)):
        seen = torch.isin(torch.arange(len(logits)), ids[:length])
        assert chosen == logits.where(~seen, (logits / penalty).minimum(logits * penalty)).argmax()


@pytest.mark.slow
@pytest.mark.parametrize(("pooling", "native"), [("bilinear", True), ("average", False)])
def test_video_is_native_only_where_it_is_pooled_as_transformers_does(
    tmp_path, make_pool, pooling, native
):
    folder = save_original(tmp_path, **ONEVISION | {"mm_spatial_pool_mode": pooling}).folder
    backend, asked = make_pool().backend(str(folder)), request(user(clip(), "What moves?"))
    assert ("<video>" in backend.prepare(asked).prompt) == native
    assert Answer(list(backend.stream(asked))).ids
