"""Miniature checkpoints in the LLaVA authors' layout, each with its twin in transformers' own."""

import io
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import sentencepiece
import torch
import transformers as tf
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TILE, PATCH, TOWER_LAYERS = 56, 14, 3
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]  # no class's default
TWIN_PLACEHOLDER = 0  # an id that no prompt holds, so the twin needs no row of its own for it
LLAMA_3_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
ANYRES = {"image_aspect_ratio": "anyres", "mm_patch_merge_type": "spatial_unpad"}
_STORED = "model.vision_tower.vision_tower.vision_model."


@dataclass
class Original:
    folder: Path
    tower: Path
    twin: object


def save_original(
    root,
    *,
    language="llama",
    tokenizer="sentencepiece",
    added=(),
    spare_rows=0,
    siglip=False,
    stored=False,
    whole_tower=True,
    files="safetensors",
    shards=1,
    twin=None,
    **config,
):
    """`config` changes config.json, where None removes a key; `twin` changes the twin's config."""
    folder, tower = root / "checkpoint", root / "tower"
    folder.mkdir(parents=True)
    rows = _save_tokenizer(folder, tokenizer, added) + spare_rows
    text = {
        **_sizes(64, layers=2),
        "vocab_size": rows,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-3,
        "rope_theta": 500.0,
        "tie_word_embeddings": config.get("tie_word_embeddings", False),
    }
    model = _twin(text | {"model_type": language}, siglip, **(twin or {}))
    tensors = _original_tensors(model, config.get("mm_projector_type", "mlp2x_gelu"), stored)
    _save_weights(folder, tensors, files, shards)
    _save_tower(tower, model, siglip, whole_tower, same_weights=not stored)
    flat = text | {
        "model_type": "llava",
        "architectures": [f"Llava{language.capitalize()}ForCausalLM"],
        "eos_token_id": 2 if tokenizer.startswith("sentencepiece") else None,
        "image_aspect_ratio": "pad",
        "mm_hidden_size": 32,
        "mm_projector_type": "mlp2x_gelu",
        "mm_vision_select_layer": -2,
        "mm_vision_tower": str(tower),
        "torch_dtype": "float16",
    }
    kept = {key: value for key, value in (flat | config).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    return Original(folder, tower, model)


def _sizes(width, layers):
    return {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "initializer_range": 0.2,
    }


def _twin(text, siglip, model_type="llava", **settings):
    vision = _sizes(32, TOWER_LAYERS) | {"image_size": TILE, "patch_size": PATCH}
    vision["model_type"] = "siglip_vision_model" if siglip else "clip_vision_model"
    settings = {
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "full" if siglip else "default",
        "tie_word_embeddings": text["tie_word_embeddings"],
    } | settings
    config = tf.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=vision,
        image_token_index=TWIN_PLACEHOLDER,
        **settings,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = tf.AutoModelForImageTextToText.from_config(config).eval()
        for weight in model.parameters():  # biases and norms start alike, which would hide a swap
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def _original_tensors(twin, projector, stored):
    inner = twin.model
    tensors = {f"model.{k}": v for k, v in inner.language_model.state_dict().items()}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    if not twin.config.tie_word_embeddings:
        tensors["lm_head.weight"] = twin.lm_head.weight
    first, second = inner.multi_modal_projector.linear_1, inner.multi_modal_projector.linear_2
    if projector == "mlp2x_gelu":
        layers = {"model.mm_projector.0": first, "model.mm_projector.2": second}
    else:
        layers = {"model.mm_projector": first}
        inner.multi_modal_projector = first
    for name, layer in layers.items():
        tensors |= {f"{name}.weight": layer.weight, f"{name}.bias": layer.bias}
    if hasattr(inner, "image_newline"):
        tensors["model.image_newline"] = inner.image_newline
    if stored:
        siglip = twin.config.vision_config.model_type == "siglip_vision_model"
        cut_off = ("head.", f"encoder.layers.{TOWER_LAYERS - 1}.") if siglip else ()
        tower = inner.vision_tower.state_dict().items()
        tensors |= {_STORED + k: v for k, v in tower if not k.startswith(cut_off)}
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _save_weights(folder, tensors, files, shards):
    stem, save = ("pytorch_model", torch.save) if files == "bin" else ("model", save_file)
    if shards == 1:
        save(tensors, folder / f"{stem}.{files}")
        return
    names = [f"{stem}-{n + 1:05}-of-{shards:05}.{files}" for n in range(shards)]
    weight_map = {key: names[n % shards] for n, key in enumerate(tensors)}
    for name in names:
        save({key: t for key, t in tensors.items() if weight_map[key] == name}, folder / name)
    (folder / f"{stem}.{files}.index.json").write_text(json.dumps({"weight_map": weight_map}))


def _save_tower(folder, twin, siglip, whole, same_weights):
    """A whole one has a text half too, and is a .bin file like OpenAI's."""
    folder.mkdir()
    config = twin.config.vision_config
    tensors = {}
    if whole:
        text = _sizes(32, layers=1) | {"vocab_size": 10, "bos_token_id": 0, "eos_token_id": 1}
        kind = "siglip" if siglip else "clip"
        config = tf.AutoConfig.for_model(kind, text_config=text, vision_config=config.to_dict())
        tensors = dict(tf.AutoModel.from_config(config).state_dict())
        tensors["vision_model.embeddings.position_ids"] = torch.arange(17)[None]
    for name, tensor in twin.model.vision_tower.state_dict().items():
        tensors[f"vision_model.{name}"] = tensor.clone() if same_weights else -tensor
    _save_weights(folder, tensors, "bin" if whole else "safetensors", shards=1)
    config.save_pretrained(folder)
    pixels = {"size": TILE, "crop_size": TILE, "image_mean": MEAN, "image_std": STD, "resample": 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))


# Tokenizers. None has <image>. Each function gives the number of tokens.


def _save_tokenizer(folder, kind, added):
    if kind.startswith("sentencepiece"):
        pieces = sentence_pieces(dummy_prefix=kind != "sentencepiece-yi")
        (folder / "tokenizer.model").write_bytes(pieces.serialized_model_proto())
        size, roles = len(pieces), {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        roles |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": kind != "sentencepiece-yi"}
        roles["legacy"] = kind != "sentencepiece"
    else:
        size, roles, special = _save_byte_level(folder, kind)
        added = [*special, *added]
    decoder = {
        size + n: {"content": token, "special": True, "normalized": False}
        for n, token in enumerate(added)
    }
    settings = roles | {"added_tokens_decoder": decoder}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return size + len(added)


@cache
def sentence_pieces(dummy_prefix=True):
    text = (
        "A chat between a user and an assistant. USER: What is this? ASSISTANT: It is [INST] red."
    )
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text] * 20),
        model_writer=model,
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        add_dummy_prefix=dummy_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def byte_level():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=True)  # id 0 is not in prompts
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _save_byte_level(folder, kind):
    tokenizer = byte_level()
    if kind == "qwen":
        tokenizer.model.save(str(folder))
        return 256, {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>"}, CHATML_TOKENS
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"bos_token": "<|begin_of_text|>", "chat_template": "{{ messages[0].content }}"}
    return 256, roles | {"tokenizer_class": "PreTrainedTokenizerFast"}, LLAMA_3_TOKENS
