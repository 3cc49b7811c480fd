"""The conversation formats that the authors trained with, as chat templates."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from vlm_demo.backends.original_llava.recipe import Recipe, unmappable


@dataclass(frozen=True)
class TurnFormat:
    """`{}` marks where a turn's content goes. The tokenizer adds any BOS."""

    title: str
    control_tokens: tuple[str, ...]
    default_system: str  # part of what the weights were trained on, so it is kept to the letter
    system: str
    user: str
    assistant: str
    cue: str  # opens the answer
    trims: bool = False
    system_inside_question: bool = False

    def template(self, image: str, video: str | None) -> str:
        """`image` and `video` are what stands in the text for each."""
        settings = {
            "default_system": self.default_system,
            "system": self.system.split("{}"),
            "user": self.user.split("{}"),
            "assistant": self.assistant.split("{}"),
            "cue": self.cue,
            "trims": self.trims,
            "inside": self.system_inside_question,
            "stands_for": {"image": image, "video": video or ""},
        }
        return "{% set format = " + json.dumps(settings) + " %}" + _TEMPLATE


# A system turn that is not the first is left out; the caller then moves it into a question.
_TEMPLATE = """
{%- macro parts(turn) -%}
  {%- if turn.content is string -%}{{ turn.content }}
  {%- else -%}{%- for part in turn.content -%}
    {{ part.text if part.type == "text" else format.stands_for[part.type] }}
  {%- endfor -%}{%- endif -%}
{%- endmacro -%}
{%- macro content(turn) -%}{{ parts(turn) | trim if format.trims else parts(turn) }}{%- endmacro -%}
{%- set told = content(messages[0]) if messages[0].role == "system" else format.default_system -%}
{%- set opening = format.system[0] ~ told ~ format.system[1] if told else "" -%}
{{ "" if format.inside else opening }}
{%- for turn in messages if turn.role != "system" -%}
  {{ format[turn.role][0] }}{{ opening if format.inside and loop.first else "" }}
  {{- content(turn) }}{{ format[turn.role][1] }}
{%- endfor -%}
{{ format.cue if add_generation_prompt else "" }}"""


def _chatml(default_system: str, gap: str) -> TurnFormat:
    system, user, assistant = (
        f"<|im_start|>{role}\n{{}}<|im_end|>{gap}" for role in ("system", "user", "assistant")
    )
    tokens = ("<|im_start|>", "<|im_end|>")
    return TurnFormat(
        "ChatML", tokens, default_system, system, user, assistant, "<|im_start|>assistant\n"
    )


def _llama3_header(role: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


_VICUNA = TurnFormat(
    title="Vicuna",
    control_tokens=("</s>",),
    default_system="A chat between a curious user and an artificial intelligence assistant. The"
    " assistant gives helpful, detailed, and polite answers to the user's questions.",
    system="{} ",
    user="USER: {} ",
    assistant="ASSISTANT: {}</s>",
    cue="ASSISTANT:",
)
_MISTRAL = TurnFormat(
    title="Mistral",
    control_tokens=("</s>",),
    default_system="",
    system="<<SYS>>\n{}\n<</SYS>>\n\n",
    user="[INST] {} [/INST]",
    assistant=" {} </s>",
    cue="",
    system_inside_question=True,
)
_LLAMA_2 = replace(
    _MISTRAL,
    title="Llama 2",
    control_tokens=("<s>", "</s>"),
    default_system="You are a helpful language and vision assistant. You are able to understand"
    " the visual content that the user provides, and assist the user with a variety of tasks using"
    " natural language.",
    assistant=" {} </s><s>",
)
_LLAMA_3 = TurnFormat(
    title="Llama 3",
    control_tokens=("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    default_system=_LLAMA_2.default_system,
    system=_llama3_header("system") + "{}<|eot_id|>",
    user=_llama3_header("user") + "{}<|eot_id|>",
    assistant=_llama3_header("assistant") + "{}<|eot_id|>",
    cue=_llama3_header("assistant"),
    trims=True,
)
_QWEN_CHATML = _chatml("You are a helpful assistant.", gap="\n")
_PLAIN_CHATML = _chatml("Answer the questions.", gap="")  # as for the 34B model, built on Yi
_LLAMA_2_CHAT = re.compile(r"llama[-_]?2[^/]*chat", re.IGNORECASE)
_CANDIDATES = {
    "llama": (_LLAMA_3, _PLAIN_CHATML, _VICUNA),
    "mistral": (_PLAIN_CHATML, _MISTRAL),
    "qwen2": (_QWEN_CHATML,),
}


def choose_format(recipe: Recipe, vocabulary: Collection[str]) -> TurnFormat:
    """No file records it, so take the language model's first whose tokens the vocabulary has."""
    for candidate in _CANDIDATES[recipe.language_model]:
        if all(token in vocabulary for token in candidate.control_tokens):
            # Vicuna has Llama 2's tokenizer, so only the trainer's note of its base can tell.
            is_chat = _LLAMA_2_CHAT.search(str(recipe.config.get("_name_or_path")))
            return _LLAMA_2 if candidate is _VICUNA and is_chat else candidate
    advice = "only the Vicuna, Llama 2 or 3, ChatML or Mistral conversation format can"
    raise unmappable(recipe.name, "a tokenizer for another conversation format", advice)
