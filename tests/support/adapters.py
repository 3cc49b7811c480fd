"""Real PEFT adapters for the miniatures, each with the peft model that it must agree with."""

import copy
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

WEIGHTS = "adapter_model.safetensors"


@dataclass
class Adapter:
    folder: Path
    model: object  # peft's own, with nothing merged


def save_adapter(folder, base, *, strength=0.1, tokens=None, **config):
    """`base` is a folder or a model. Training is a random step on all that peft would train."""
    if isinstance(base, Path):
        model = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    else:
        model = copy.deepcopy(base)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        if tokens:
            model.resize_token_embeddings(tokens, mean_resizing=False)
        tuned = peft.get_peft_model(model, peft.LoraConfig(**config)).eval()
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight.data += strength * torch.randn_like(weight)
    tuned.save_pretrained(folder, save_embedding_layers=True if tokens else "auto")
    return Adapter(folder, tuned)


def edit_tensors(folder, change):
    """`change` gives the new tensors, by name, from the old."""
    old = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file(change(old), folder / WEIGHTS)


def renamed(tensors, moves):
    """With the first of the beginnings in `moves` that fits replaced, after peft's own prefix."""

    def rename(name):
        name = name.removeprefix("base_model.model.")
        old = next(filter(name.startswith, moves), "")
        return "base_model.model." + moves.get(old, "") + name.removeprefix(old)

    return {rename(name): tensor for name, tensor in tensors.items()}
