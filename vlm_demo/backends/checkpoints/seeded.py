"""A checkpoint whose weights are drawn from a seed as it loads, so they take no disk or network.

transformers' own initial values make attention so even that a wrong position changes nothing.
These keep every activation near 1, which no dtype overflows, and make attention selective.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForImageTextToText,
    GenerationConfig,
)

from vlm_demo.backends.checkpoints import layout

_BLOCK_VALUES = 1 << 24  # drawn at a time, in float32
_SMALL = 0.1  # the spread of biases, and of a norm's weights around 1
_QUERY_GAIN = 3.0  # the spread of attention scores: a few tokens stand out among thousands
_HEAD_GAIN = 2.0  # the spread of logits
_RESIDUAL_OUTPUTS = ("o_proj", "out_proj", "proj", "down_proj", "fc2")


def write_seed(folder: Path, config: Any, seed: int = 0) -> None:
    with torch.device("meta"):
        parameters = AutoModelForImageTextToText.from_config(config).num_parameters()
    (folder / layout.SEEDED).write_text(json.dumps({"seed": seed, "parameters": parameters}))


def from_pretrained(folder: Path, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Given no tensors, transformers makes each one straight on its device."""
    config = AutoConfig.from_pretrained(folder)
    model, report = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict={},
        generation_config=GenerationConfig.from_pretrained(folder),
        **options,
    )
    _fill(model, layout.read_json(folder / layout.SEEDED)["seed"])
    return model, {**report, "missing_keys": ()}


@torch.no_grad()
def _fill(model: Any, seed: int) -> None:
    for number, (name, weight) in enumerate(model.named_parameters()):
        mean, spread = _distribution(model, name, weight)
        generator = torch.Generator(weight.device).manual_seed(seed * 1_000_000 + number)
        for block in weight.view(-1).split(_BLOCK_VALUES):
            drawn = torch.empty_like(block, dtype=torch.float32)
            # Rounded as published weights are, so that every dtype gets the same model.
            block.copy_(drawn.normal_(mean, spread, generator=generator).bfloat16())


def _distribution(model: Any, name: str, weight: torch.Tensor) -> tuple[float, float]:
    path, _, role = name.rpartition(".")
    if weight.ndim == 1:
        return float(role == "weight"), _SMALL
    if isinstance(model.get_submodule(path), nn.Embedding):
        return 0, 1
    # Together the layers add about as much as the embedding holds, however many they are, or a
    # deep model would blow rounding up until it hid a fault.
    gains = dict.fromkeys(_RESIDUAL_OUTPUTS, model.config.text_config.num_hidden_layers**-0.5)
    gains |= {"q_proj": _QUERY_GAIN, "lm_head": _HEAD_GAIN}
    return 0, gains.get(path.rpartition(".")[2], 1) * weight[0].numel() ** -0.5
