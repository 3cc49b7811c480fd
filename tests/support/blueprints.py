"""The test entry of each architecture: a miniature's processor and config, by its model type.

Processors scale and tile as the makers' do, and templates have the habits of the published ones.
"""

from dataclasses import replace
from functools import partial

import transformers as tf

from vlm_demo.diagnostics import stand_ins
from vlm_demo.diagnostics.stand_ins import (
    MINIATURES,
    Blueprint,
    Size,
    assemble,
    byte_tokenizer,
    chatml,
    each,
    in_order,
    layers,
    rotary,
    template,
)

BLUEPRINTS = {name: partial(stand_ins.blueprint, size) for name, size in MINIATURES.items()}
TEXT = MINIATURES["llava"].text
WORDS = "{{ p.text }}"
NEWLINE = "{{ '\\n' }}"
CHATML = ["<|im_start|>", "<|im_end|>"]


def entry(*architectures):
    def register(build):
        BLUEPRINTS.update({name: partial(build, name) for name in architectures})
        return build

    return register


def tower(image_size, patch_size, **more):
    return layers(2, 32, 64, 2, image_size=image_size, patch_size=patch_size, **more)


def square(side):
    return {"height": side, "width": side}


def refuse(condition, message):
    return "{% if " + condition + " %}{{ raise_exception('" + message + "') }}{% endif %}"


@entry("idefics3", "smolvlm")
def smolvlm(architecture):
    special = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
    special += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = byte_tokenizer(special, bos_token="<|im_start|>", eos_token="<end_of_utterance>")
    turn = "{{ turn.role | capitalize }}:"
    turn += "{% if turn.content is string or turn.content[0].type != 'image' %}{{ ' ' }}{% endif %}"
    turn += in_order(image="<image>") + "<end_of_utterance>\n"
    shared = {"image_seq_len": 16, "chat_template": template(turn, "<|im_start|>", "Assistant:")}
    tiles = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    if architecture == "idefics3":
        processor = tf.Idefics3Processor(tf.Idefics3ImageProcessor(**tiles), tokenizer, **shared)
    else:
        sampling = {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 512}}
        videos = tf.SmolVLMVideoProcessor(**tiles, video_sampling=sampling)
        images = tf.SmolVLMImageProcessor(**tiles)
        processor = tf.SmolVLMProcessor(images, tokenizer, videos, **shared)
    return assemble(
        Size(architecture, TEXT, tower(512, 32)),
        processor,
        scale_factor=4,
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )


@entry("qwen3_vl", "qwen3_vl_moe", "qwen3_5")
def qwen3(architecture):
    earlier = BLUEPRINTS["qwen2_vl"]()
    tokenizer = earlier.processor.tokenizer
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>"])
    chat = chatml(
        in_order(
            image="<|vision_start|><|image_pad|><|vision_end|>",
            video="<|vision_start|><|video_pad|><|vision_end|>",
        )
    )
    text = MINIATURES["qwen2_vl"].text | {"head_dim": 16}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 16, "deepstack_visual_indexes": [0]}
    vision |= {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64}
    if architecture == "qwen3_vl_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    if architecture == "qwen3_5":
        del vision["deepstack_visual_indexes"]
        text |= rotary(1e4, mrope_section=[2, 1, 1], partial_rotary_factor=0.25)
        text |= {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        late_system = "messages[1:] | selectattr('role', 'eq', 'system') | list"
        chat = refuse(late_system, "The system turn comes first") + chat
        chat += "{% if add_generation_prompt %}<think>" + NEWLINE
        chat += "{% if enable_thinking is false %}" + NEWLINE + "</think>\n\n{% endif %}{% endif %}"
    pixels = {"shortest_edge": 3136, "longest_edge": 12_845_056}
    images = tf.Qwen2VLImageProcessor(patch_size=16, size=pixels)
    processor = tf.Qwen3VLProcessor(images, tokenizer, tf.Qwen3VLVideoProcessor(), chat)
    names = ("image", "video", "vision_start", "vision_end")
    ids = {f"{name}_token_id": getattr(earlier.config, f"{name}_token_id") for name in names}
    parts = assemble(Size(architecture, text, vision), processor, **ids)
    return parts._replace(generation=earlier.generation)


@entry("llava_next", "llava_next_video")
def llava_next(architecture):
    llava = BLUEPRINTS["llava"]().processor
    tiling = {
        "image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
    }
    crop = {"size": {"shortest_edge": 336}, "crop_size": square(336)}
    parts = {"image_processor": tf.LlavaNextImageProcessor(**crop, **tiling)}
    parts |= {"tokenizer": llava.tokenizer, "patch_size": 42, "num_additional_image_tokens": 1}
    parts |= {"vision_feature_select_strategy": "default"}
    ids = {"image_token_index": llava.image_token_id}
    pictures, words = each("image", "<image>\n"), each("text", WORDS)
    if architecture == "llava_next":
        turn = "{% if turn.role == 'system' %}<<SYS>>\n" + words + NEWLINE + "<</SYS>>\n\n"
        turn += "{% elif turn.role == 'user' %}[INST] " + pictures + words + " [/INST]"
        turn += "{% else %}{{ ' ' }}" + words + "<\\s> {% endif %}"
        processor = tf.LlavaNextProcessor(**parts, chat_template=template(turn))
    else:
        llava.tokenizer.add_tokens(["<video>"], special_tokens=True)
        chat = llava.chat_template.replace(pictures, pictures + each("video", "<video>\n"))
        videos = tf.LlavaNextVideoVideoProcessor(**crop)
        processor = tf.LlavaNextVideoProcessor(videos, **parts, chat_template=chat)
        ids["video_token_index"] = processor.video_token_id
    size = replace(MINIATURES["llava"], architecture=architecture)
    return assemble(size, processor, image_seq_length=64, **ids, **tiling)


@entry("gemma3", "t5gemma2")
def gemma(architecture):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    names["image_token"] = "<image_soft_token>"
    turns = ["<start_of_turn>", "<end_of_turn>"]
    tokenizer = byte_tokenizer(turns, bos_token="<bos>", eos_token="<eos>", **names)
    tokenizer.add_tokens(["\n\n", "\n\n\n"])  # so a picture's tokens merge with those before it
    # The system prompt opens the first question, and the roles must alternate.
    opening = "{{ bos_token }}{% set lead = '' %}{% if messages[0].role == 'system' %}"
    opening += "{% set lead = messages[0].content[0].text + '\\n\\n' %}"
    opening += "{% set messages = messages[1:] %}{% endif %}"
    turn = refuse("(turn.role == 'user') == (loop.index is even)", "Roles must alternate")
    turn += "<start_of_turn>{{ turn.role | replace('assistant', 'model') }}\n"
    turn += "{{ lead if loop.first }}" + in_order(
        text="{{ p.text | trim }}", image="<start_of_image>"
    )
    chat = template(turn + "<end_of_turn>\n", opening, "<start_of_turn>model" + NEWLINE)
    processor = tf.Gemma3Processor(tf.Gemma3ImageProcessor(size=square(896)), tokenizer, chat, 16)
    text = TEXT | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 32}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    ids = {f"{name}_index": getattr(tokenizer, f"{name}_id") for name in names}
    size = Size("gemma3", text, tower(896, 112, vision_use_head=False))
    parts = assemble(size, processor, mm_tokens_per_image=16, **ids)
    parts.generation.eos_token_id = tokenizer.convert_tokens_to_ids(["<eos>", "<end_of_turn>"])
    if architecture == "gemma3":
        return parts
    text |= {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id}
    encoder = {"text_config": dict(text), "vision_config": size.vision, "mm_tokens_per_image": 16}
    config = tf.T5Gemma2Config(
        encoder=encoder | ids, decoder=text, image_token_index=tokenizer.image_token_id
    )
    return Blueprint(processor, config, parts.generation)


@entry("internvl")
def internvl(architecture):
    names = {"start_image_token": "<img>", "end_image_token": "</img>"}
    names |= {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size=square(448)),
        byte_tokenizer(CHATML, eos_token="<|im_end|>", **names),
        tf.InternVLVideoProcessor(size=square(448)),
        image_seq_length=4,
        chat_template=chatml(in_order(image="<IMG_CONTEXT>\n", video="<video>\n")),
    )
    size = Size(architecture, TEXT, tower(448, 112))
    return assemble(size, processor, image_token_id=processor.image_token_id, image_seq_length=4)


@entry("mistral3")
def mistral3(architecture):
    special = ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
    tokenizer = byte_tokenizer(special, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(["[INST]", "[/INST]"])  # not marked as special, as in some conversions
    turn = "{% if turn.role == 'user' %}[INST]" + in_order(image="[IMG]") + "[/INST]"
    turn += "{% elif turn.role == 'system' %}[SYSTEM_PROMPT]" + in_order() + "[/SYSTEM_PROMPT]"
    turn += "{% else %}{{ turn.content[0].text + eos_token }}{% endif %}"
    processor = tf.PixtralProcessor(
        tf.PixtralImageProcessor(size={"longest_edge": 1540}, patch_size=square(14)),
        tokenizer,
        patch_size=14,
        spatial_merge_size=2,
        chat_template=template(turn, "{{ bos_token }}"),
    )
    size = Size(architecture, TEXT | {"sliding_window": None}, tower(1540, 14))
    return assemble(size, processor, image_token_index=processor.image_token_id)


@entry("glm4v")
def glm(architecture):
    ids = {"image": "<|image|>", "video": "<|video|>"}
    for kind in ("image", "video"):
        ids |= {f"{kind}_start": f"<|begin_of_{kind}|>", f"{kind}_end": f"<|end_of_{kind}|>"}
    roles = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"]
    tokenizer = byte_tokenizer([*roles, *ids.values()])
    content = in_order(
        image="<|begin_of_image|><|image|><|end_of_image|>",
        video="<|begin_of_video|><|video|><|end_of_video|>",
    )
    # No token ends a turn: the next role's does.
    chat = template("<|{{ turn.role }}|>\n" + content, "[gMASK]<sop>", "<|assistant|>" + NEWLINE)
    processor = tf.Glm4vProcessor(
        tf.Glm4vImageProcessor(), tokenizer, tf.Glm4vVideoProcessor(), chat
    )
    text = TEXT | rotary(1e4, mrope_section=[2, 1, 1], partial_rotary_factor=0.5)
    vision = {"depth": 2, "num_heads": 2, "hidden_size": 32, "intermediate_size": 64}
    token_id = tokenizer.convert_tokens_to_ids
    parts = assemble(
        Size(architecture, text, vision | {"out_hidden_size": 64}),
        processor,
        **{f"{name}_token_id": token_id(token) for name, token in ids.items()},
    )
    parts.generation.eos_token_id = token_id(["<|endoftext|>", "<|user|>"])
    return parts


@entry("lfm2_vl")
def lfm2_vl(architecture):
    special = [*CHATML, "<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    special += [f"<|img_row_{r}_col_{c}|>" for r in range(1, 11) for c in range(1, 11)]
    processor = tf.Lfm2VlProcessor(
        tf.Lfm2VlImageProcessor(),
        byte_tokenizer(special, bos_token="<|startoftext|>", eos_token="<|im_end|>"),
        chatml(in_order(image="<image>"), "{{ bos_token }}"),
    )
    text = TEXT | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    size = Size(architecture, text, layers(2, 32, 64, 2, vision_use_head=False))
    ids = {"image_token_id": processor.image_token_id}
    return assemble(size, processor, projector_hidden_size=32, **ids)


@entry("mllama")
def mllama(architecture):
    special = ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>", "<|image|>"]
    tokenizer = byte_tokenizer(special, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>")
    # It takes a system prompt only as a string, and only where there is no picture.
    pictures = "'image' in messages[1:] | sum('content', []) | map(attribute='type')"
    opening = refuse("messages[0].role == 'system' and " + pictures, "No system with pictures")
    turn = "<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n{% if turn.role == 'system' %}"
    turn += "{{ turn.content | trim }}{% else %}" + in_order(image="<|image|>") + "{% endif %}"
    reply = "<|start_header_id|>assistant<|end_header_id|>\n\n"
    chat = template(turn + "<|eot_id|>", opening + "{{ bos_token }}", reply)
    processor = tf.MllamaProcessor(tf.MllamaImageProcessor(size=square(560)), tokenizer, chat)
    # The picture's token lies beyond the vocabulary that the model writes in.
    text = TEXT | {"num_hidden_layers": 3, "cross_attention_layers": [1]} | rotary(5e5)
    text["vocab_size"] = processor.image_token_id
    vision = tower(560, 112, num_global_layers=1, intermediate_layers_indices=[0])
    size = Size(architecture, text, vision | {"vision_output_dim": 64})
    return assemble(size, processor, image_token_index=processor.image_token_id)


@entry("florence2")
def florence2(architecture):
    """An encoder-decoder whose processor, and not its template, places the one picture."""
    roles = {"bos_token": "<s>", "eos_token": "</s>", "image_token": "<image>"}
    tokenizer = byte_tokenizer([], **roles)
    images = tf.CLIPImageProcessor(size=square(192), do_center_crop=False, image_seq_length=37)
    chat = template(in_order() + "{{ ' ' if not loop.last }}")
    processor = tf.Florence2Processor(images, tokenizer, chat_template=chat)
    text = {"d_model": 64, "init_std": 0.2, "max_position_embeddings": 8192}
    for half in ("encoder", "decoder"):
        text |= {f"{half}_layers": 2, f"{half}_attention_heads": 4, f"{half}_ffn_dim": 128}
    vision = {"depths": [1] * 4, "embed_dim": [8, 8, 16, 16], "projection_dim": 64}
    vision |= {"num_heads": [2] * 4, "num_groups": [2] * 4}
    parts = assemble(
        Size(architecture, text, vision), processor, image_token_id=processor.image_token_id
    )
    parts.generation.decoder_start_token_id = tokenizer.eos_token_id
    return parts


@entry("got_ocr2")
def got_ocr2(architecture):
    """Its processor refuses a prompt with no picture, and a nested list of them."""
    tokenizer = byte_tokenizer([*CHATML, "<img>", "</img>", "<imgpad>"], eos_token="<|im_end|>")
    chat = chatml(in_order(image="<img><imgpad></img>\n"))
    processor = tf.GotOcr2Processor(tf.GotOcr2ImageProcessor(size=square(1024)), tokenizer, chat)
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "mlp_dim": 16}
    vision |= {"output_channels": 16, "global_attn_indexes": [], "initializer_range": 0.2}
    size = Size(architecture, TEXT, vision)
    return assemble(size, processor, image_token_index=processor.image_token_id)


@entry("gemma4")
def gemma4(architecture):
    names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    sound = {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = byte_tokenizer(
        ["<|turn>"], bos_token="<bos>", eos_token="<turn|>", **names, **sound
    )
    turn = "<|turn>{{ turn.role | replace('assistant', 'model') }}\n"
    turn += in_order(text="{{ p.text | trim }}", image="<|image|>", video="<|video|>")
    processor = tf.Gemma4Processor(
        tf.Gemma4AudioFeatureExtractor(),
        tf.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer,
        tf.Gemma4VideoProcessor(),
        template(turn + "<turn|>\n", "{{ bos_token }}", "<|turn>model" + NEWLINE),
    )
    text = TEXT | {"head_dim": 16, "global_head_dim": 16, "sliding_window": 32}
    text |= {"vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 8}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    vision = layers(1, 32, 64, 2, num_key_value_heads=2, head_dim=16, position_embedding_size=256)
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in names}
    ids["video_token_id"] = processor.video_token_id
    return assemble(Size(architecture, text, vision), processor, **ids)


@entry("granite4_vision")
def granite4_vision(architecture):
    """Its features are added inside the language model's layers."""
    tokenizer = byte_tokenizer(["<|start_of_role|>", "<|end_of_role|>", "<image>"])
    turn = "<|start_of_role|>{{ turn.role }}<|end_of_role|>" + each("image", "<image>\n")
    turn += each("text", WORDS) + "{{ eos_token }}\n"
    shared = {"vision_feature_select_strategy": "full", "downsample_rate": "4/8"}
    tiling = {"image_grid_pinpoints": [[384, 384], [384, 768], [768, 384], [768, 768]]}
    processor = tf.Granite4VisionProcessor(
        tf.LlavaNextImageProcessor(size=square(384), crop_size=square(384), **tiling),
        tokenizer,
        patch_size=48,
        chat_template=template(turn, reply="<|start_of_role|>assistant<|end_of_role|>"),
        **shared,
    )
    vision = tower(384, 48, hidden_size=64, model_type="siglip_vision_model")
    return assemble(
        Size(architecture, TEXT, vision),
        processor,
        image_token_index=processor.image_token_id,
        deepstack_layer_map=[[-1, 0]],
        spatial_target_layers=[1],
        qformer_config={"num_hidden_layers": 1, "intermediate_size": 64},
        **shared,
        **tiling,
    )


@entry("paligemma")
def paligemma(architecture):
    """Its prompt's tokens all see one another, and its processor gives labels for training."""
    images = tf.SiglipImageProcessor(size=square(224), image_seq_length=16)
    tokenizer = byte_tokenizer([], bos_token="<bos>")
    processor = tf.PaliGemmaProcessor(images, tokenizer, template(in_order(image="<image>")))
    size = Size(architecture, TEXT | {"head_dim": 16}, tower(224, 56, vision_use_head=False))
    return assemble(size, processor, image_token_index=processor.image_token_id, projection_dim=64)
