"""The config and the processor that transformers would have saved for the same model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers as tf

from vlm_demo.backends.checkpoints import layout
from vlm_demo.backends.original_llava.conversation import choose_format
from vlm_demo.backends.original_llava.recipe import Recipe, read_recipe
from vlm_demo.backends.original_llava.tokenizer import IMAGE, VIDEO, load_tokenizer, picture_text
from vlm_demo.backends.original_llava.tower import Tower, fetch_tower, stand_in_notes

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
    recipe = read_recipe(layout.read_json(config_folder / layout.CONFIG), name)
    tower = fetch_tower(recipe, config_folder)
    tokenizer = load_tokenizer(recipe, folder)
    config = _config(recipe, tower, tokenizer)
    title, template = _chat_template(recipe, folder, tokenizer)
    processor = _processor(tower, config, tokenizer=tokenizer, chat_template=template)
    notes = [f"{name} is LLaVA in its original layout, prompted with {title}."]
    if recipe.aspect_ratio == "square":
        notes.append(f"{name} was trained without padding; pictures are padded so none is cropped.")
    return Description(recipe, tower, config, processor, (*notes, *stand_in_notes(recipe, tower)))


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
