"""Whether the engine would answer as the reference does. Each check says why not, or nothing."""

from typing import Any

from torch import nn

from vlm_demo.backends.checkpoints.unmerged import base_of
from vlm_demo.backends.families import FAMILIES

_TEXT_MODELS = {
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    *(f.text_type for f in FAMILIES if f.text_type),
}
# The others change with the prompt's length, so a cached prefix would not stay valid.
_FIXED_ROTARY_TYPES = {"default", "linear", "llama3", "yarn"}

# What `generate` would act on and the engine does not, each with the value that turns it off.
_GENERATION_SETTINGS = {
    **dict.fromkeys(["guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["min_length", "min_new_tokens", "remove_invalid_values", "token_healing"], 0),
    **dict.fromkeys(["sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "stop_strings", "max_time"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"]),
}
_PROJECTIONS = {
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
}
_NORMS = {"input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"}


def config_obstacle(config: Any, context_tokens: int) -> str:
    text = config.get_text_config()
    if text.model_type not in _TEXT_MODELS:
        return f"{text.model_type} layers"
    if getattr(config, "quantization_config", None):
        return "a checkpoint that is saved quantised"
    rotary = text.rope_parameters
    if rotary["rope_type"] not in _FIXED_ROTARY_TYPES:
        return f"{rotary['rope_type']} rotary embeddings"
    window = getattr(text, "sliding_window", None)
    slides = "sliding_attention" in (getattr(text, "layer_types", None) or ["sliding_attention"])
    if slides and window and window < context_tokens:
        return f"a sliding window of {window:,} tokens"
    return ""


def model_obstacle(model: Any) -> str:
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "a model spread over several devices"
    for name, off in _GENERATION_SETTINGS.items():
        if getattr(model.generation_config, name, None) not in (None, off, []):
            return f"{name} in a generation config"
    if type(base_of(model.lm_head)) is not nn.Linear:
        return f"{type(model.lm_head).__name__} layers"
    return next(filter(None, map(_layer_obstacle, model.get_decoder().layers)), "")


def _layer_obstacle(layer: Any) -> str:
    for name, module in layer.named_modules():
        kind = type(module).__name__
        if name in _PROJECTIONS:
            known = type(base_of(module)) is nn.Linear
        elif name.removesuffix(".base") in _PROJECTIONS:
            known = True
        elif name in _NORMS:
            known = kind.endswith("RMSNorm")
        else:
            known = not list(module.parameters(recurse=False))
        if not known:
            return f"{kind} layers"
    return ""
