"""int8 and int4 weights on CUDA, through bitsandbytes. On a CPU the engine does it itself."""

import logging
from typing import Any

import torch
from transformers import BitsAndBytesConfig

# Rounding a vision tower changes what the model reads, so only the language layers are rounded.
_KEPT = ("visual", "vision_tower", "vision_model", "multi_modal_projector", "connector")


def quantize_arguments(quantize: str, dtype: str) -> dict[str, Any]:
    """For `from_pretrained`."""
    if quantize == "none":
        return {}
    # In bfloat16 it warns about a cast at every int8 product.
    logging.getLogger("bitsandbytes.autograd").setLevel(logging.ERROR)
    config = BitsAndBytesConfig(
        load_in_8bit=quantize == "int8",
        load_in_4bit=quantize == "int4",
        llm_int8_skip_modules=["lm_head", *(f"model.{name}" for name in _KEPT)],
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=getattr(torch, dtype),
    )
    return {"quantization_config": config}
