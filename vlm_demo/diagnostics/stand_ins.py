"""Models of the real architectures that need no download, at full size or in miniature.

Everything but the weights is built offline. Text costs a token a byte.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import transformers as tf
from tokenizers.pre_tokenizers import ByteLevel

from vlm_demo.backends.checkpoints.seeded import write_seed


@dataclass(frozen=True)
class Size:
    """As the config states it."""

    architecture: str
    text: dict[str, Any]
    vision: dict[str, Any]


class Blueprint(NamedTuple):
    processor: Any
    config: Any
    generation: Any


def layers(count: int, width: int, inner: int, heads: int, **more: Any) -> dict[str, Any]:
    return {
        "num_hidden_layers": count,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        **more,
    }


def rotary(theta: float, **more: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **more}}


_QWEN2_7B = layers(28, 3584, 18_944, 28, num_key_value_heads=4, max_position_embeddings=32_768)
_QWEN_VL_7B = _QWEN2_7B | rotary(1e6, mrope_section=[16, 24, 24]) | {"rms_norm_eps": 1e-6}
_QWEN_TOWER: dict[str, Any] = {"depth": 32, "num_heads": 16, "patch_size": 14}

# By the catalog's names for the checkpoints whose config.json these follow.
FULL_SIZE = {
    "qwen2-vl-7b": Size(
        "qwen2_vl",
        _QWEN_VL_7B | {"vocab_size": 152_064},
        _QWEN_TOWER | {"embed_dim": 1280, "hidden_size": 3584},
    ),
    "qwen2.5-vl-7b": Size(
        "qwen2_5_vl",
        _QWEN_VL_7B | {"vocab_size": 152_064, "max_position_embeddings": 128_000},
        _QWEN_TOWER
        | {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
        | {"fullatt_block_indexes": [7, 15, 23, 31], "tokens_per_second": 2},
    ),
    "llava-1.5-7b": Size(
        "llava",
        layers(32, 4096, 11_008, 32, max_position_embeddings=4096)
        | {"vocab_size": 32_064, "rms_norm_eps": 1e-5},
        layers(24, 1024, 4096, 16, image_size=336, patch_size=14),
    ),
    "llava-onevision-7b": Size(
        "llava_onevision",
        _QWEN2_7B | rotary(1e6) | {"vocab_size": 152_128},
        layers(26, 1152, 4304, 16, image_size=384, patch_size=14),
    ),
}

# With the usual initializer_range of 0.02, wrong positions give the same tokens.
_TEXT = layers(
    2, 64, 128, 4, num_key_value_heads=2, max_position_embeddings=8192, initializer_range=0.2
)
_QWEN_TEXT = _TEXT | rotary(1e4, mrope_section=[2, 3, 3])
_QWEN_VISION: dict[str, Any] = {"depth": 2, "num_heads": 2, "patch_size": 14}

# Pictures are scaled and tiled as by the real checkpoints, but LLaVA's patches are coarser.
MINIATURES = {
    size.architecture: size
    for size in [
        Size("qwen2_vl", _QWEN_TEXT, _QWEN_VISION | {"embed_dim": 32, "hidden_size": 64}),
        Size(
            "qwen2_5_vl",
            _QWEN_TEXT,
            _QWEN_VISION
            | {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64}
            | {"fullatt_block_indexes": [1], "tokens_per_second": 2},
        ),
        Size("llava", _TEXT, layers(2, 32, 64, 2, image_size=336, patch_size=42)),
        Size("llava_onevision", _TEXT, layers(2, 32, 64, 2, image_size=384, patch_size=42)),
    ]
}


def write_stand_in(size: Size, folder: Path) -> None:
    """A folder of a few hundred kilobytes that loads like any other checkpoint."""
    parts = blueprint(size)
    for part in parts:
        part.save_pretrained(folder)
    write_seed(folder, parts.config)


def blueprint(size: Size) -> Blueprint:
    build = {"qwen2_vl": _qwen, "qwen2_5_vl": _qwen, "llava": _llava, "llava_onevision": _onevision}
    return build[size.architecture](size)


def _qwen(size: Size) -> Blueprint:
    names = "im_start im_end vision_start vision_end image_pad video_pad box_start box_end"
    names += " object_ref_start object_ref_end"
    tokenizer = byte_tokenizer([f"<|{name}|>" for name in names.split()], eos_token="<|im_end|>")
    token_id = tokenizer.convert_tokens_to_ids
    content = in_order(
        image="<|vision_start|><|image_pad|><|vision_end|>",
        video="<|vision_start|><|video_pad|><|vision_end|>",
    )
    default_system = "<|im_start|>system\nBe helpful.<|im_end|>\n"
    opening = "{% if messages[0].role != 'system' %}" + default_system + "{% endif %}"
    kind = tf.Qwen2VLProcessor if size.architecture == "qwen2_vl" else tf.Qwen2_5_VLProcessor
    processor = kind(
        tf.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 12_845_056}),
        tokenizer,
        tf.Qwen2VLVideoProcessor(),
        chat_template=chatml(content, opening),
    )
    parts = assemble(
        size,
        processor,
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
    )
    # Qwen ships with sampling on, but so narrow that it is greedy.
    sampling = {"do_sample": True, "temperature": 0.01, "top_k": 1, "top_p": 0.001}
    parts.generation.update(eos_token_id=token_id(["<|im_end|>", "<|endoftext|>"]), **sampling)
    return parts


def _llava(size: Size) -> Blueprint:
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *map(chr, range(33, 127))]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tf.LlamaTokenizer(vocab=vocab, merges=[], add_bos_token=True, pad_token="<pad>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    # LLaVA's templates move a turn's images ahead of its text, and lose plain-string content.
    turn = "{% if turn.role != 'system' %}{{ turn.role | upper }}: {% endif %}"
    turn += each("image", "<image>\n") + each("text", "{{ p.text }} ")
    processor = tf.LlavaProcessor(
        tf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336}),
        tokenizer,
        patch_size=size.vision["patch_size"],
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template(turn, reply="ASSISTANT:"),
    )
    return assemble(
        size, processor, image_token_index=processor.image_token_id, image_seq_length=_patches(size)
    )


def _onevision(size: Size) -> Blueprint:
    special = ["<|im_start|>", "<|im_end|>", "<image>", "<video>"]
    content = each("image", "<image>\n") + each("video", "<video>\n") + each("text", "{{ p.text }}")
    processor = tf.LlavaOnevisionProcessor(
        tf.LlavaOnevisionImageProcessor(),
        byte_tokenizer(special, eos_token="<|im_end|>"),
        tf.LlavaOnevisionVideoProcessor(),
        num_image_tokens=_patches(size),
        vision_feature_select_strategy="full",
        chat_template=chatml(content),
    )
    return assemble(
        Size(size.architecture, size.text, size.vision | {"vision_use_head": False}),
        processor,
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
    )


def _patches(size: Size) -> int:
    return (size.vision["image_size"] // size.vision["patch_size"]) ** 2


def byte_tokenizer(special: Sequence[str], **roles: Any) -> Any:
    vocab = {letter: index for index, letter in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = tf.Qwen2Tokenizer(vocab=vocab, merges=[], **roles)
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    return tokenizer


def assemble(size: Size, processor: Any, **more: Any) -> Blueprint:
    tokenizer = processor.tokenizer
    ids = {f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in ("bos", "eos", "pad")}
    config = tf.AutoConfig.for_model(
        size.architecture,
        # Copies, as configs change the dictionaries that they are given.
        text_config={"vocab_size": len(tokenizer), **ids, **deepcopy(size.text)},
        vision_config=deepcopy(size.vision),
        tie_word_embeddings=False,
        **more,
    )
    return Blueprint(processor, config, tf.GenerationConfig(**ids))


def template(turn: str, opening: str = "", reply: str = "") -> str:
    return (
        opening + "{% for turn in messages %}" + turn + "{% endfor %}"
        "{% if add_generation_prompt %}" + reply + "{% endif %}"
    )


def chatml(content: str, opening: str = "") -> str:
    newline = "{{ '\\n' }}"  # Jinja trims a bare one after a tag
    turn = "<|im_start|>{{ turn.role }}" + newline + content + "<|im_end|>\n"
    return template(turn, opening, "<|im_start|>assistant" + newline)


def each(kind: str, output: str) -> str:
    return "{% for p in turn.content if p.type == '" + kind + "' %}" + output + "{% endfor %}"


def in_order(**outputs: str) -> str:
    cases = "".join(
        "{% if p.type == '" + kind + "' %}" + output + "{% endif %}"
        for kind, output in {"text": "{{ p.text }}", **outputs}.items()
    )
    return (
        "{% if turn.content is string %}{{ turn.content }}{% else %}"
        "{% for p in turn.content %}" + cases + "{% endfor %}{% endif %}"
    )
