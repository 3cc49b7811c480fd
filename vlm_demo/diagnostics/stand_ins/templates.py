"""A chat template for each architecture, with the habits of the published one."""


def _each(kind: str, output: str) -> str:
    return "{% for p in turn.content if p.type == '" + kind + "' %}" + output + "{% endfor %}"


def _in_order(**outputs: str) -> str:
    cases = "".join(
        "{% if p.type == '" + kind + "' %}" + output + "{% endif %}"
        for kind, output in outputs.items()
    )
    return (
        "{% if turn.content is string %}{{ turn.content }}{% else %}"
        "{% for p in turn.content %}" + cases + "{% endfor %}{% endif %}"
    )


def _template(turn: str, opening: str = "", reply: str = "") -> str:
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


def _chatml(content: str, opening: str = "") -> str:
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
TEMPLATES = {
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
    "idefics3": _SMOLVLM_TEMPLATE,
    "smolvlm": _SMOLVLM_TEMPLATE,
}
