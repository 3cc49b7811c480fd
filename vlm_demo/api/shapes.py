"""What the routes take. These classes both check a body and describe it in OpenAPI."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from vlm_demo.api.replies import ApiError
from vlm_demo.tasks.reason.task import MAX_CHAINS

Json = dict[str, Any]

ANY = object()
_CACHE_HINTS = ("prompt_cache_", "cache_control")
# A message's fields that would change the prompt, in OpenAI's API or in those that imitate it.
_UNSUPPORTED = ("tool_calls", "function_call", "audio", "images", "files", "prefix", "partial")
_PAGES = "Such as 1,3-5, or auto to search. Default: all, or auto if they do not fit."
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Length = Annotated[int, Field(ge=1, lt=2**63)]
Temperature = Annotated[float, Field(ge=0, le=2)]
TopP = Annotated[float, Field(ge=0, le=1)]
StopTexts = Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=4)]


def _or_string(shape: Any, expand: Callable[[str], object], expected: str) -> BeforeValidator:
    """The field may also be a string, which stands for what `expand` makes of it."""

    def expanded(value: object) -> object:
        if not isinstance(value, str | list | dict):
            raise PydanticCustomError("choice", f"Input should be a string or {expected}")
        return expand(value) if isinstance(value, str) else value

    return BeforeValidator(expanded, json_schema_input_type=str | shape)


Stop = Annotated[StopTexts, _or_string(StopTexts, lambda text: [text], "a list of strings")]


class Shape(BaseModel):
    """Null counts as not given. Any other field is refused, unless its value asks for nothing."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)
    harmless: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_harmless(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data

        def asks_nothing(name: str, value: object) -> bool:
            values = cls.harmless.get(name, ())
            is_hint = name.startswith(_CACHE_HINTS)
            return value is None or is_hint or values is ANY or value in values

        return {name: value for name, value in data.items() if not asks_nothing(name, value)}

    @classmethod
    def checked(cls, data: Json) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problem = error.errors(include_url=False, include_input=False)[0]
        # Names in angle brackets tell the members of a union apart, and are no part of the body.
        steps = [step for step in problem["loc"] if not str(step).startswith("<")]
        path = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:80]}" for s in steps).lstrip(".")
        if problem["type"] == "missing":
            raise ApiError(f"{path} is required.", path, code="missing_required_parameter")
        if problem["type"] == "extra_forbidden":
            raise ApiError(f"{path} is not supported here.", path, code="unsupported_parameter")
        advice = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
        raise ApiError(f"{path} is not valid: {advice[0].lower()}{advice[1:]}.", path)


class TextPart(Shape):
    type: Literal["text"]
    text: str


class VideoUrl(Shape):
    harmless: ClassVar = {"format": ANY}  # a media type; the contents decide

    url: str = Field(description="A base64 data URL, or a web URL if the operator allows them.")


class ImageUrl(VideoUrl):
    detail: Literal["auto", "low", "medium", "high", "original"] = "auto"


class ImagePart(Shape):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, _or_string(ImageUrl, lambda url: {"url": url}, "an object")]


class VideoPart(Shape):
    type: Literal["video_url"]
    video_url: VideoUrl


class File(Shape):
    harmless: ClassVar = VideoUrl.harmless

    filename: str | None = Field(None, max_length=255)
    file_data: str | None = Field(None, description="Required: base64, bare or as a data URL.")
    pages: str | None = Field(None, max_length=1000, description=_PAGES)
    password: str | None = Field(None, max_length=1000, description="Of a locked PDF.")


class FilePart(Shape):
    type: Literal["file"]
    file: File


Part = Annotated[
    Annotated[TextPart, Tag("<text>")]
    | Annotated[ImagePart, Tag("<image_url>")]
    | Annotated[VideoPart, Tag("<video_url>")]
    | Annotated[FilePart, Tag("<file>")],
    Discriminator(
        lambda part: f"<{part.get('type')}>" if isinstance(part, dict) else None,
        "choice",
        "Input should be an object whose type is text, image_url, video_url or file",
    ),
]
Parts = Annotated[list[Part], Field(min_length=1, fail_fast=True)]
_PARTS_OR_TEXT = _or_string(Parts, lambda text: [{"type": "text", "text": text}], "a list of parts")


class Message(Shape):
    """Clients send replies back with records of their own, so unknown fields are ignored."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Parts, _PARTS_OR_TEXT]

    @model_validator(mode="before")
    @classmethod
    def _drop_records(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if name in cls.model_fields or (value and name in _UNSUPPORTED)
        }


class JsonSchema(Shape):
    harmless: ClassVar = {"description": ANY}

    name: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = Field(True, description="The schema is enforced either way.")


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Shape):
    harmless: ClassVar = {"include_obfuscation": ANY, "continuous_usage_stats": (False,)}

    include_usage: bool = False


class _NoCallRequired:
    def __contains__(self, choice: object) -> bool:
        match choice:
            case "none" | "auto" | {"allowed_tools": {"mode": "auto"}}:
                return True
        return False


class Sampled(Shape):
    """An option that is left out takes the value that the server was started with."""

    harmless: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(["user", "metadata", "safety_identifier", "request_id", "store"], ANY),
        **dict.fromkeys(["prediction", "service_tier", "priority"], ANY),  # these are about speed
        # Answering in text is the model's right, unless a call is required.
        **dict.fromkeys(["tools", "functions", "parallel_tool_calls"], ANY),
        "tool_choice": _NoCallRequired(),
        "function_call": ("none", "auto"),
        "logit_bias": ({},),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        "best_of": (1,),
        "echo": (False,),
        "min_p": (0,),
        "min_tokens": (0,),
        "ignore_eos": (False,),
        "stop_token_ids": ([],),
        "skip_special_tokens": (True,),
        "chat_template_kwargs": ({},),
        "mm_processor_kwargs": ({},),
    }

    messages: list[Message] = Field(min_length=1, max_length=2048, fail_fast=True)
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = Field(None, description="Overrides max_tokens.")
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: int = Field(0, ge=-1, lt=2**31, description="0 or -1 keeps every token.")
    seed: Seed | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)


class ChatRequest(Sampled):
    model: str
    n: int = Field(1, ge=1, lt=2**31)
    stop: Stop = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20, description="Needs logprobs.")
    response_format: ResponseFormat = ResponseFormat(type="text")
    guided_regex: str | None = Field(None, min_length=1, description="The answer matches it.")
    continue_final_message: bool = Field(False, description="Go on with the assistant's message.")
    add_generation_prompt: bool | None = Field(
        None, description="May only be the opposite of continue_final_message."
    )


class OneQuestion(Sampled):
    harmless: ClassVar = {
        **Sampled.harmless,
        "n": (1,),
        "stop": ([],),
        "stream": (False,),
        "logprobs": (False,),
        "response_format": ({"type": "text"},),
    }

    model: str | None = None


class ReasonRequest(OneQuestion):
    """`messages` holds one user message, after an optional system message."""

    summary_model: str | None = None
    chains: int = Field(1, ge=1, le=MAX_CHAINS, description="Chains to sample.")
    chain: str | None = Field(None, description="Summarised in place of a new chain.")


class ExtractRequest(OneQuestion):
    """The files of its one user message are one document. Give `fields` or `schema`."""

    fields: str | None = Field(None, description="Such as vendor,date:date,total:money.")
    definition: dict[str, Any] | None = Field(None, alias="schema", description="A JSON Schema.")


class UfoRequest(Shape):
    """The request of UFO's LLaVA client."""

    model: str | None = None
    prompt: str = Field(description="In one of LLaVA's conversation templates, or plain.")
    image: str = Field(description="Bare base64.")
    temperature: Temperature | None = None
    top_p: TopP | None = None
    max_new_tokens: Length | None = None
    stop: Stop = []
