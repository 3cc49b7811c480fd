"""A tiny checkpoint with random weights for each supported architecture, saved as real ones are.

Greedy answers are printable ASCII and never end early.
"""

import atexit
import shutil
import tempfile
import threading
from functools import cache
from pathlib import Path

from vlm_demo.diagnostics.stand_ins.sizes import MINIATURES

ARCHITECTURES = tuple(MINIATURES)
CONTEXT_TOKENS = MINIATURES["llava"].text["max_position_embeddings"]

_building = threading.Lock()


def miniature(architecture: str) -> Path:
    """The checkpoint's folder, shared by the whole test run: copy it before changing it."""
    with _building:
        return _saved(architecture)


@cache
def _saved(architecture):
    import torch
    from transformers import AutoModelForImageTextToText

    from vlm_demo.diagnostics.stand_ins.blueprints import blueprint

    processor, config, generation = blueprint(MINIATURES[architecture])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(ARCHITECTURES.index(architecture))
        model = AutoModelForImageTextToText.from_config(config)
    _prefer_printable_tokens(model, processor.tokenizer)
    model.generation_config = generation
    root = Path(tempfile.mkdtemp(prefix="vlm-demo-miniature-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    folder = root / "checkpoint"  # the name must not give the family away
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _prefer_printable_tokens(model, tokenizer):
    for token, index in tokenizer.get_vocab().items():
        if not (len(token) == 1 and (token.isascii() or token in "Ġ▁")):
            model.lm_head.weight.data[index] = 0
