"""A tiny checkpoint with random weights for each architecture, saved as real ones are.

Greedy answers are printable ASCII and never end early.
"""

import atexit
import shutil
import tempfile
import threading
from functools import cache
from pathlib import Path

# Each has an entry in blueprints.py. Add new ones last, since a name's place seeds its weights.
ARCHITECTURES = (  # of the tuned families
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava", "llava_next", "llava_onevision"),
    *("idefics3", "smolvlm"),
)
GENERIC = (
    *("gemma3", "internvl", "qwen3_5", "qwen3_vl_moe", "mistral3", "glm4v", "lfm2_vl"),
    *("llava_next_video", "mllama", "t5gemma2", "florence2", "got_ocr2", "gemma4"),
    "granite4_vision",
)
LOOKS_AHEAD = "paligemma"  # plain transformers cannot ask it a question with no picture
CONTEXT_TOKENS = 8192

_building = threading.Lock()


def miniature(architecture: str) -> Path:
    """The checkpoint's folder, shared by the whole test run: copy it before changing it."""
    with _building:
        return _saved(architecture)


@cache
def _saved(architecture):
    import torch
    from transformers import AutoModelForImageTextToText

    from tests.support.blueprints import BLUEPRINTS

    processor, config, generation = BLUEPRINTS[architecture]()
    group = ARCHITECTURES if architecture in ARCHITECTURES else (*GENERIC, LOOKS_AHEAD)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(group.index(architecture))
        model = AutoModelForImageTextToText.from_config(config)
        if architecture in GENERIC:
            _let_pictures_through(model)
    _prefer_printable_tokens(model, processor.tokenizer)
    model.generation_config = generation
    root = Path(tempfile.mkdtemp(prefix="vlm-demo-miniature-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    folder = root / "checkpoint"  # the name must not give the family away
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _let_pictures_through(model):
    """Gemma's projector and Mllama's gates start at zero."""
    for name, weight in model.named_parameters():
        if name.endswith(("projection_weight", "_gate")):
            weight.data.normal_(0, 0.5)


def _prefer_printable_tokens(model, tokenizer):
    rows = model.get_output_embeddings().weight.data
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for token, index in tokenizer.get_vocab().items():
        if index < len(rows) and not (len(token) == 1 and (token.isascii() or token in "Ġ▁")):
            rows[index] *= 0.01 if tied else 0
