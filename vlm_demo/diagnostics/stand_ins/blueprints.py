"""Everything of a checkpoint but its weights, built offline. Text costs a token a byte."""

from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import transformers as tf
from tokenizers.pre_tokenizers import ByteLevel

from vlm_demo.backends.checkpoints.seeded import write_seed
from vlm_demo.diagnostics.stand_ins.sizes import Size
from vlm_demo.diagnostics.stand_ins.templates import TEMPLATES


class Blueprint(NamedTuple):
    processor: Any
    config: Any
    generation: Any


def blueprint(size: Size) -> Blueprint:
    build = {
        **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl"], _qwen),
        **dict.fromkeys(["llava", "llava_next"], _llava),
        "llava_onevision": _onevision,
        **dict.fromkeys(["idefics3", "smolvlm"], _smolvlm),
    }[size.architecture]
    return build(deepcopy(size))  # configs change the dictionaries that they are given


def write_stand_in(size: Size, folder: Path) -> None:
    """A folder of a few hundred kilobytes that loads like any other checkpoint."""
    parts = blueprint(size)
    for part in parts:
        part.save_pretrained(folder)
    write_seed(folder, parts.config)


def _byte_level_tokenizer(special: list[str], **roles: str) -> Any:
    vocab = {letter: index for index, letter in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = tf.Qwen2Tokenizer(vocab=vocab, merges=[], **roles)
    tokenizer.add_special_tokens({"extra_special_tokens": special})
    return tokenizer


def _byte_fallback_tokenizer() -> Any:
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *map(chr, range(33, 127))]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tf.LlamaTokenizer(vocab=vocab, merges=[], add_bos_token=True, pad_token="<pad>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    return tokenizer


def _config(size: Size, tokenizer: Any, text: dict[str, Any], vision: Any, **more: Any) -> Any:
    special = {f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in ("bos", "eos", "pad")}
    return tf.AutoConfig.for_model(
        size.architecture,
        text_config={"vocab_size": len(tokenizer), **special, **size.text, **text},
        vision_config=size.vision | vision,
        tie_word_embeddings=False,
        **more,
    )


def _generation(tokenizer: Any, **more: Any) -> Any:
    special = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    return tf.GenerationConfig(**special | more)


def _patches(size: Size) -> int:
    return (size.vision["image_size"] // size.vision["patch_size"]) ** 2


def _qwen(size: Size) -> Blueprint:
    names = "im_start im_end vision_start vision_end image_pad video_pad box_start box_end"
    names += " object_ref_start object_ref_end"
    tokenizer = _byte_level_tokenizer(
        [f"<|{name}|>" for name in names.split()], eos_token="<|im_end|>"
    )
    if size.architecture == "qwen3_vl":
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>"])
    processor_class, video_class = {
        "qwen2_vl": (tf.Qwen2VLProcessor, tf.Qwen2VLVideoProcessor),
        "qwen2_5_vl": (tf.Qwen2_5_VLProcessor, tf.Qwen2VLVideoProcessor),
        "qwen3_vl": (tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor),
    }[size.architecture]
    processor = processor_class(
        image_processor=tf.Qwen2VLImageProcessor(
            patch_size=size.vision["patch_size"],
            size={"shortest_edge": 3136, "longest_edge": 12_845_056},
        ),
        video_processor=video_class(),
        tokenizer=tokenizer,
        chat_template=TEMPLATES[size.architecture],
    )
    token_id = tokenizer.convert_tokens_to_ids
    config = _config(
        size,
        tokenizer,
        text={},
        vision={},
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
    )
    # Qwen ships with sampling on, but so narrow that it is greedy.
    sampling = {"do_sample": True, "temperature": 0.01, "top_k": 1, "top_p": 0.001}
    stops = token_id(["<|im_end|>", "<|endoftext|>"])
    return Blueprint(processor, config, _generation(tokenizer, eos_token_id=stops, **sampling))


def _llava(size: Size) -> Blueprint:
    tokenizer = _byte_fallback_tokenizer()
    processor_class, image_class = {
        "llava": (tf.LlavaProcessor, tf.CLIPImageProcessor),
        "llava_next": (tf.LlavaNextProcessor, tf.LlavaNextImageProcessor),
    }[size.architecture]
    grids = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
    tiling = {"image_grid_pinpoints": grids} if size.architecture == "llava_next" else {}
    processor = processor_class(
        image_processor=image_class(
            size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336}, **tiling
        ),
        tokenizer=tokenizer,
        patch_size=size.vision["patch_size"],
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATES[size.architecture],
    )
    config = _config(
        size,
        tokenizer,
        text={"model_type": "llama"},
        vision={"model_type": "clip_vision_model"},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=_patches(size),
        **tiling,
    )
    return Blueprint(processor, config, _generation(tokenizer))


def _onevision(size: Size) -> Blueprint:
    tokenizer = _byte_level_tokenizer(
        ["<|im_start|>", "<|im_end|>", "<image>", "<video>"], eos_token="<|im_end|>"
    )
    processor = tf.LlavaOnevisionProcessor(
        image_processor=tf.LlavaOnevisionImageProcessor(),
        video_processor=tf.LlavaOnevisionVideoProcessor(),
        tokenizer=tokenizer,
        num_image_tokens=_patches(size),
        vision_feature_select_strategy="full",
        chat_template=TEMPLATES[size.architecture],
    )
    config = _config(
        size,
        tokenizer,
        text={"model_type": "qwen2"},
        vision={"model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
    )
    return Blueprint(processor, config, _generation(tokenizer))


def _smolvlm(size: Size) -> Blueprint:
    special = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
    special += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = _byte_level_tokenizer(
        special, bos_token="<|im_start|>", eos_token="<end_of_utterance>"
    )
    shuffle = 4  # a square of this many patches a side becomes one token
    tiles = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    shared = {
        "tokenizer": tokenizer,
        "image_seq_len": _patches(size) // shuffle**2,
        "chat_template": TEMPLATES[size.architecture],
    }
    if size.architecture == "idefics3":
        processor = tf.Idefics3Processor(tf.Idefics3ImageProcessor(**tiles), **shared)
    else:
        sampling = {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 512}}
        videos = tf.SmolVLMVideoProcessor(**tiles, video_sampling=sampling)
        processor = tf.SmolVLMProcessor(
            tf.SmolVLMImageProcessor(**tiles), video_processor=videos, **shared
        )
    config = _config(
        size,
        tokenizer,
        text={"model_type": "llama"},
        vision={},
        scale_factor=shuffle,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    return Blueprint(processor, config, _generation(tokenizer))
