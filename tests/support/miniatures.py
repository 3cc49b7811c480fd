"""A tiny checkpoint with random weights for each supported architecture, built offline.

Pictures are scaled and tiled as by the real checkpoints, but LLaVA's and SmolVLM's patches are
coarser, so they cost fewer tokens. Greedy answers are printable ASCII and never end early.
"""

import atexit
import shutil
import tempfile
import threading
from functools import cache
from pathlib import Path

ARCHITECTURES = (
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "llava",
    "llava_next",
    "llava_onevision",
    "idefics3",
    "smolvlm",
)
CONTEXT_TOKENS = 8192

_building = threading.Lock()


def miniature(architecture: str) -> Path:
    """The checkpoint's folder, shared by the whole test run: copy it before changing it."""
    with _building:
        return _saved(architecture)


@cache
def _saved(architecture):
    import torch
    from transformers import AutoModelForImageTextToText, GenerationConfig

    family = {"qwen": _qwen, "llav": _llava}.get(architecture[:4], _smolvlm)
    processor, config, generation = family(architecture)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(ARCHITECTURES.index(architecture))
        model = AutoModelForImageTextToText.from_config(config)
    _prefer_printable_tokens(model, processor.tokenizer)
    model.generation_config = GenerationConfig(
        pad_token_id=processor.tokenizer.pad_token_id, **generation
    )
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


# Chat templates


def _each(kind, output):
    return "{% for p in turn.content if p.type == '" + kind + "' %}" + output + "{% endfor %}"


def _in_order(**outputs):
    cases = "".join(
        "{% if p.type == '" + kind + "' %}" + output + "{% endif %}"
        for kind, output in outputs.items()
    )
    return (
        "{% if turn.content is string %}{{ turn.content }}{% else %}"
        "{% for p in turn.content %}" + cases + "{% endfor %}{% endif %}"
    )


def _template(turn, opening="", reply=""):
    return (
        opening + "{% for turn in messages %}" + turn + "{% endfor %}"
        "{% if add_generation_prompt %}" + reply + "{% endif %}"
    )


_NEWLINE = "{{ '\\n' }}"  # Jinja trims a bare one after a tag
_TEXT = "{{ p.text }}"
_CHATML_REPLY = "<|im_start|>assistant" + _NEWLINE
_QWEN_DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe helpful.<|im_end|>\n{% endif %}"
)
_QWEN_CONTENT = _in_order(
    text=_TEXT,
    image="<|vision_start|><|image_pad|><|vision_end|>",
    video="<|vision_start|><|video_pad|><|vision_end|>",
)
# LLaVA's templates move a turn's images ahead of its text, and lose plain-string content.
_IMAGES_FIRST = _each("image", "<image>\n")


def _chatml(content, opening=""):
    turn = "<|im_start|>{{ turn.role }}" + _NEWLINE + content + "<|im_end|>\n"
    return _template(turn, opening, _CHATML_REPLY)


_SMOLVLM_TEMPLATE = _template(
    "{{ turn.role | capitalize }}:"
    "{% if turn.content is string or turn.content[0].type != 'image' %}{{ ' ' }}{% endif %}"
    + _in_order(text=_TEXT, image="<image>")
    + "<end_of_utterance>\n",
    opening="<|im_start|>",
    reply="Assistant:",
)
_TEMPLATES = {
    "qwen2_vl": _chatml(_QWEN_CONTENT, _QWEN_DEFAULT_SYSTEM),
    "qwen2_5_vl": _chatml(_QWEN_CONTENT, _QWEN_DEFAULT_SYSTEM),
    "qwen3_vl": _chatml(_QWEN_CONTENT),
    "llava": _template(
        "{% if turn.role != 'system' %}{{ turn.role | upper }}: {% endif %}"
        + _IMAGES_FIRST
        + _each("text", _TEXT + " "),
        reply="ASSISTANT:",
    ),
    "llava_next": _template(
        "{% if turn.role == 'system' %}<<SYS>>\n" + _each("text", _TEXT) + _NEWLINE + "<</SYS>>\n\n"
        "{% elif turn.role == 'user' %}[INST] " + _IMAGES_FIRST + _each("text", _TEXT) + " [/INST]"
        "{% else %}{{ ' ' }}" + _each("text", _TEXT) + "<\\s> {% endif %}"
    ),
    "llava_onevision": _chatml(_IMAGES_FIRST + _each("video", "<video>\n") + _each("text", _TEXT)),
}


# Tokenizers


def _byte_level_tokenizer(special, **roles):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    vocab = {letter: index for index, letter in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=[], **roles)
    tokenizer.add_special_tokens({"extra_special_tokens": special})
    return tokenizer


def _byte_fallback_tokenizer():
    from transformers import LlamaTokenizer

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *map(chr, range(33, 127))]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocab=vocab, merges=[], add_bos_token=True, pad_token="<pad>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    return tokenizer


# Each family gives its processor, config and generation defaults.


def _text_config(tokenizer, **more):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT_TOKENS,
        "initializer_range": 0.2,  # with the usual 0.02, wrong positions give the same tokens
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        **more,
    }


def _vision_config(**more):
    return {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        **more,
    }


def _qwen(architecture):
    import transformers as tf

    names = "im_start im_end vision_start vision_end image_pad video_pad box_start box_end"
    names += " object_ref_start object_ref_end"
    tokenizer = _byte_level_tokenizer(
        [f"<|{name}|>" for name in names.split()], eos_token="<|im_end|>"
    )
    later = {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64}
    processor_class, video_class, vision = {
        "qwen2_vl": (
            tf.Qwen2VLProcessor,
            tf.Qwen2VLVideoProcessor,
            {"embed_dim": 32, "hidden_size": 64, "patch_size": 14},
        ),
        "qwen2_5_vl": (
            tf.Qwen2_5_VLProcessor,
            tf.Qwen2VLVideoProcessor,
            {**later, "patch_size": 14, "fullatt_block_indexes": [1], "tokens_per_second": 2},
        ),
        "qwen3_vl": (
            tf.Qwen3VLProcessor,
            tf.Qwen3VLVideoProcessor,
            {**later, "patch_size": 16, "deepstack_visual_indexes": [0]},
        ),
    }[architecture]
    text = _text_config(
        tokenizer,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
    )
    if architecture == "qwen3_vl":
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>"])
        text |= {"head_dim": 16, "vocab_size": len(tokenizer)}
    processor = processor_class(
        image_processor=tf.Qwen2VLImageProcessor(
            patch_size=vision["patch_size"],
            size={"shortest_edge": 3136, "longest_edge": 12_845_056},
        ),
        video_processor=video_class(),
        tokenizer=tokenizer,
        chat_template=_TEMPLATES[architecture],
    )
    token_id = tokenizer.convert_tokens_to_ids
    config = tf.AutoConfig.for_model(
        architecture,
        text_config=text,
        vision_config={"depth": 2, "num_heads": 2, **vision},
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
        tie_word_embeddings=False,
    )
    # Qwen ships with sampling on, but so narrow that it is greedy.
    generation = {"do_sample": True, "temperature": 0.01, "top_k": 1, "top_p": 0.001}
    generation["eos_token_id"] = token_id(["<|im_end|>", "<|endoftext|>"])
    return processor, config, generation


def _llava(architecture):
    import transformers as tf

    if architecture == "llava_onevision":
        return _onevision()
    tokenizer = _byte_fallback_tokenizer()
    processor_class, image_class = {
        "llava": (tf.LlavaProcessor, tf.CLIPImageProcessor),
        "llava_next": (tf.LlavaNextProcessor, tf.LlavaNextImageProcessor),
    }[architecture]
    grids = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
    tiling = {"image_grid_pinpoints": grids} if architecture == "llava_next" else {}
    processor = processor_class(
        image_processor=image_class(
            size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336}, **tiling
        ),
        tokenizer=tokenizer,
        patch_size=42,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_TEMPLATES[architecture],
    )
    config = tf.AutoConfig.for_model(
        architecture,
        text_config=_text_config(tokenizer, model_type="llama"),
        vision_config=_vision_config(model_type="clip_vision_model", image_size=336, patch_size=42),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=64,
        tie_word_embeddings=False,
        **tiling,
    )
    return processor, config, {"eos_token_id": tokenizer.eos_token_id}


def _onevision():
    import transformers as tf

    tokenizer = _byte_level_tokenizer(
        ["<|im_start|>", "<|im_end|>", "<image>", "<video>"], eos_token="<|im_end|>"
    )
    processor = tf.LlavaOnevisionProcessor(
        image_processor=tf.LlavaOnevisionImageProcessor(),
        video_processor=tf.LlavaOnevisionVideoProcessor(),
        tokenizer=tokenizer,
        num_image_tokens=81,
        vision_feature_select_strategy="full",
        chat_template=_TEMPLATES["llava_onevision"],
    )
    config = tf.LlavaOnevisionConfig(
        text_config=_text_config(tokenizer, model_type="qwen2"),
        vision_config=_vision_config(
            model_type="siglip_vision_model", image_size=384, patch_size=42, vision_use_head=False
        ),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
        tie_word_embeddings=False,
    )
    return processor, config, {"eos_token_id": tokenizer.eos_token_id}


def _smolvlm(architecture):
    import transformers as tf

    special = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
    special += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = _byte_level_tokenizer(
        special, bos_token="<|im_start|>", eos_token="<end_of_utterance>"
    )
    tiles = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    shared = {"tokenizer": tokenizer, "image_seq_len": 16, "chat_template": _SMOLVLM_TEMPLATE}
    if architecture == "idefics3":
        processor = tf.Idefics3Processor(tf.Idefics3ImageProcessor(**tiles), **shared)
    else:
        sampling = {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 512}}
        videos = tf.SmolVLMVideoProcessor(**tiles, video_sampling=sampling)
        processor = tf.SmolVLMProcessor(
            tf.SmolVLMImageProcessor(**tiles), video_processor=videos, **shared
        )
    config = tf.AutoConfig.for_model(
        architecture,
        text_config=_text_config(tokenizer, model_type="llama"),
        vision_config=_vision_config(image_size=512, patch_size=32),
        scale_factor=4,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=False,
    )
    return processor, config, {"eos_token_id": tokenizer.eos_token_id}
