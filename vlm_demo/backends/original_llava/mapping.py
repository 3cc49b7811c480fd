"""The config, processor and model that transformers would have saved for the same weights."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from tokenizers import AddedToken
from transformers import Qwen2Tokenizer, TokenizersBackend
from transformers.modeling_utils import load_state_dict
from transformers.utils import requires_backends

from vlm_demo.backends.checkpoints import adapters, layout
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.original_llava import recipe as original
from vlm_demo.backends.original_llava.conversation import choose_format
from vlm_demo.backends.original_llava.recipe import Recipe, Tower, unmappable

Tensors = dict[str, torch.Tensor]

# The language model's settings lie among LLaVA's own in one flat config.
_TEXT_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "mlp_bias"),
    *("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters", "rms_norm_eps"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
    *("tie_word_embeddings", "bos_token_id", "eos_token_id"),
)
_VISION_KEYS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "hidden_act", "layer_norm_eps"),
    *("image_size", "patch_size", "num_channels"),
)
_PIXEL_KEYS = ("image_mean", "image_std", "resample", "rescale_factor", "do_normalize")
IMAGE, VIDEO = "<image>", "<video>"
_START, _END = "<im_start>", "<im_end>"
# What a LoRA's text-only base lacks, or has in another size.
_FROM_ADAPTER = re.compile(
    r"model\.image_newline|(model\.mm_projector(\.\d)?|model\.embed_tokens|lm_head)\.(weight|bias)"
)
_OTHER_HALF = ("text_model.", "text_projection.", "visual_projection.", "logit_")


@dataclass(frozen=True)
class Description:
    recipe: Recipe
    tower: Tower
    config: Any
    processor: Any
    notes: tuple[str, ...]


def describe(folder: Path, name: str, config_folder: Path | None = None) -> Description:
    """`config_folder` is an adapter's, where the config saved with that counts."""
    config_folder = config_folder or folder
    recipe = original.read_recipe(layout.read_json(config_folder / layout.CONFIG), name)
    tower = original.fetch_tower(recipe, config_folder)
    tokenizer = load_tokenizer(recipe, folder)
    config = _config(recipe, tower, tokenizer)
    title, template = _chat_template(recipe, folder, tokenizer)
    processor = _processor(tower, config, tokenizer=tokenizer, chat_template=template)
    notes = [f"{name} is LLaVA in its original layout, prompted with {title}."]
    if recipe.aspect_ratio == "square":
        notes.append(f"{name} was trained without padding; pictures are padded so none is cropped.")
    if (used := tower.snapshot.repo) not in (None, recipe.tower):
        notes.append(f"{name}'s vision tower {recipe.tower} is not here; using {used}.")
    return Description(recipe, tower, config, processor, tuple(notes))


def _config(recipe: Recipe, tower: Tower, tokenizer: Any) -> Any:
    vision = _pick(tower.settings, _VISION_KEYS) | {"num_hidden_layers": tower.layers}
    if tower.is_siglip:
        vision |= {"model_type": "siglip_vision_model", "vision_use_head": False}
    else:
        vision |= {"model_type": "clip_vision_model"}
    keeps_all = tower.is_siglip or recipe.keeps_class_token  # SigLIP has no class token to drop
    more: dict[str, Any] = {}
    if recipe.tiled:
        more["image_grid_pinpoints"] = recipe.grids(vision["image_size"])
    if recipe.model_type == "llava_onevision":
        more["vision_aspect_ratio"] = recipe.aspect_ratio
        more["video_token_index"] = tokenizer.convert_tokens_to_ids(VIDEO)
    return tf.AutoConfig.for_model(
        recipe.model_type,
        text_config=_pick(recipe.config, _TEXT_KEYS) | {"model_type": recipe.language_model},
        vision_config=vision,
        image_token_index=tokenizer.convert_tokens_to_ids(IMAGE),
        projector_hidden_act="linear" if recipe.linear_projector else "gelu",
        vision_feature_layer=-1 if tower.is_siglip else recipe.layer,
        vision_feature_select_strategy="full" if keeps_all else "default",
        tie_word_embeddings=bool(recipe.config.get("tie_word_embeddings")),
        **more,
    )


def _chat_template(recipe: Recipe, folder: Path, tokenizer: Any) -> tuple[str, str]:
    """A template that places pictures was put there on purpose; others are the language model's."""
    path = folder / "chat_template.jinja"
    if path.is_file() and IMAGE in (own := path.read_text(encoding="utf-8")):
        return f"its own {path.name}", own
    chosen = choose_format(recipe, tokenizer.get_vocab())
    video = picture_text(recipe, tokenizer, VIDEO) if _pools_like_onevision(recipe) else None
    template = chosen.template(picture_text(recipe, tokenizer, IMAGE), video)
    return f"the {chosen.title} format", template


def _pools_like_onevision(recipe: Recipe) -> bool:
    """If not, the template has no place for a video, whose frames then go in as pictures."""
    return (
        recipe.model_type == "llava_onevision"
        and recipe.config.get("mm_spatial_pool_mode") == "bilinear"
        and recipe.config.get("mm_newline_position", "one_token") == "one_token"
    )


def _processor(tower: Tower, config: Any, **shared: Any) -> Any:
    side, patch = config.vision_config.image_size, config.vision_config.patch_size
    square = {"height": side, "width": side}
    pixels = _pixel_settings(tower)
    if config.model_type == "llava_onevision":
        return tf.LlavaOnevisionProcessor(
            image_processor=tf.LlavaOnevisionImageProcessor(
                size=square, image_grid_pinpoints=config.image_grid_pinpoints, **pixels
            ),
            video_processor=tf.LlavaOnevisionVideoProcessor(size=square, **pixels),
            num_image_tokens=(side // patch) ** 2,
            vision_feature_select_strategy="full",  # that count already leaves out a class token
            vision_aspect_ratio=config.vision_aspect_ratio,
            **shared,
        )
    pixels |= {"size": {"shortest_edge": side}, "crop_size": square}
    shared |= {
        "patch_size": patch,
        "vision_feature_select_strategy": config.vision_feature_select_strategy,
        "num_additional_image_tokens": int(not tower.is_siglip),
    }
    if config.model_type == "llava":
        return tf.LlavaProcessor(tf.CLIPImageProcessor(**pixels), **shared)
    tiler = tf.LlavaNextImageProcessor(image_grid_pinpoints=config.image_grid_pinpoints, **pixels)
    return tf.LlavaNextProcessor(tiler, **shared)


def _pixel_settings(tower: Tower) -> dict[str, Any]:
    folder = tower.snapshot.folder
    combined = layout.optional_json(folder / "processor_config.json").get("image_processor")
    saved = combined or layout.read_json(folder / "preprocessor_config.json")
    usual = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} if tower.is_siglip else {}
    return usual | _pick(saved, _PIXEL_KEYS)


def _pick(settings: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: settings[key] for key in keys if key in settings}


def load_tokenizer(recipe: Recipe, folder: Path) -> Any:
    tokenizer = _tokenizer_class(folder).from_pretrained(folder, local_files_only=True)
    stated = layout.optional_json(folder / "tokenizer_config.json").get("add_bos_token")
    usual = recipe.language_model != "qwen2"
    tokenizer.add_eos_token = False
    tokenizer.add_bos_token = bool(tokenizer.bos_token) and (usual if stated is None else stated)
    _add(tokenizer, *choose_format(recipe, tokenizer.get_vocab()).control_tokens)
    if recipe.config.get("mm_use_im_start_end"):
        _add_picture_brackets(recipe, tokenizer)
    _add(tokenizer, IMAGE, *([VIDEO] if recipe.model_type == "llava_onevision" else []))
    return tokenizer


def picture_text(recipe: Recipe, tokenizer: Any, placeholder: str) -> str:
    """What stands for a picture in a prompt, so that it gives the authors' tokens."""
    if recipe.config.get("mm_use_im_start_end"):
        return f"{_START}{placeholder}{_END}\n"
    # They tokenise the text after a picture on its own, so SentencePiece starts it with a space.
    as_one_text = tokenizer.tokenize(f"{placeholder}\n")[1:] == tokenizer.tokenize("\n")
    return f"{placeholder}\n" if as_one_text else f"{placeholder} \n"


def _tokenizer_class(folder: Path) -> Any:
    """The generic class follows the files; `LlamaTokenizer` would impose its own spacing."""
    if (folder / "tokenizer.json").is_file():
        return TokenizersBackend
    if (folder / "tokenizer.model").is_file():
        requires_backends(TokenizersBackend, ["sentencepiece", "protobuf"])
        return TokenizersBackend
    return Qwen2Tokenizer  # vocab.json and merges.txt


def _add_picture_brackets(recipe: Recipe, tokenizer: Any) -> None:
    """In the order of training, which gave them their rows of the embeddings."""
    if _START not in tokenizer.get_vocab() and recipe.config.get("mm_use_im_patch_token", True):
        _add(tokenizer, "<im_patch>")
    _add(tokenizer, _START, _END)
    rows = recipe.config.get("vocab_size") or len(tokenizer)
    if max(tokenizer.convert_tokens_to_ids([_START, _END])) >= rows:
        what = f"mm_use_im_start_end but no embeddings for {_START} and {_END}"
        raise unmappable(recipe.name, what, "check that setting in its config.json")


def _add(tokenizer: Any, *tokens: str) -> None:
    """A token that the vocabulary already has keeps its id."""
    added = [AddedToken(token, special=True, normalized=False) for token in tokens]
    tokenizer.add_tokens(added, special_tokens=True)


def from_pretrained(
    folder: Path, name: str, adapter: Snapshot | None, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Stands in for transformers' function of this name, with `output_loading_info` set."""
    config_folder = layout.config_folder(folder, adapter.folder if adapter else None)
    description = describe(folder, name, config_folder)
    config = description.config
    tensors = _tensors(folder, description, None if config_folder == folder else adapter)
    if "vocab_size" not in description.recipe.config:
        config.text_config.vocab_size = len(tensors["model.language_model.embed_tokens.weight"])
    model_class = tf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    model, report = model_class.from_pretrained(None, config=config, state_dict=tensors, **options)
    if report["unexpected_keys"]:
        raise original.unused_tensors(name, report["unexpected_keys"])
    _grow_input_embeddings(model, len(description.processor.tokenizer))
    saved = description.recipe.config | layout.optional_json(folder / "generation_config.json")
    decoding = _pick(saved, ("eos_token_id", "repetition_penalty"))
    model.generation_config = tf.GenerationConfig(**decoding)
    return model, report


def _tensors(folder: Path, description: Description, adapter: Snapshot | None) -> Tensors:
    """Under transformers' names, and without those that the authors' code does not use either."""
    tower = description.tower
    saved = _read(folder, layout.weight_files(folder))
    if adapter:
        tuned = adapters.read_tensors(adapter)
        saved |= {name: tuned[name] for name in filter(_FROM_ADAPTER.fullmatch, tuned)}
    original.check_names(description.recipe, saved)
    if not original.stores_tower(saved):  # a stored one may have been trained further
        separate = _read(tower.snapshot.folder, tower.snapshot.weights)
        saved |= {original.STORED_TOWER + name: tensor for name, tensor in separate.items()}
    cut_off = ("head.", f"encoder.layers.{tower.layers}.") if tower.is_siglip else ()
    unused = tuple(f"model.vision_tower.{part}" for part in (*_OTHER_HALF, *cut_off))
    tensors = {}
    for name, tensor in saved.items():
        old = next(filter(name.startswith, original.RENAMED), "")
        new = original.RENAMED.get(old, "") + name.removeprefix(old)
        if not (new.startswith(unused) or new.endswith(original.COMPUTED)):
            tensors[new] = tensor
    if description.recipe.linear_projector:
        # transformers' projector always has two layers, so the second passes its input on.
        width = description.config.text_config.hidden_size
        tensors[original.PROJECTOR + "linear_2.weight"] = torch.eye(width)
        tensors[original.PROJECTOR + "linear_2.bias"] = torch.zeros(width)
    return tensors


def _read(folder: Path, files: Iterable[str]) -> Tensors:
    """The files are mapped into memory, so a tensor is read only when it is used."""
    shards = (load_state_dict(folder / file, weights_only=True) for file in files)
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def _grow_input_embeddings(model: Any, tokens: int) -> None:
    """Give placeholders rows, which pictures overwrite. A wider head would change the softmax."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows, width = table.weight.shape
    if tokens <= rows:
        return
    tied = head.weight is table.weight
    grown = torch.cat([table.weight.data, table.weight.new_zeros(tokens - rows, width)])
    table.weight, table.num_embeddings = torch.nn.Parameter(grown), tokens
    if tied:
        head.weight = torch.nn.Parameter(grown[:rows])  # still one copy in memory
        model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = False
