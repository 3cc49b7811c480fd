"""The operator's settings: flags first, then `VLM_DEMO_<NAME>` variables, then defaults."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from platformdirs import user_data_path
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.core.options import ChatOptions, Detail, Sampling

DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
EngineName = Literal["auto", "reference", "fast"]
QuantizeName = Literal["auto", "none", "int8", "int4"]
TabName = Literal["chat", "reason", "compare", "transcribe", "batch"]
_ZERO_GPU_MODELS = ("qwen2-vl-2b", "llava-1.5-7b")  # all load at start-up, so not the whole catalog
_SECRETS = ("auth", "api_key")


def on_space() -> bool:
    """Nothing says whether a Space is private, so each is treated as public."""
    return bool(os.environ.get("SPACE_ID"))


def on_zero_gpu() -> bool:
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")


def _default_tabs() -> tuple[TabName, ...]:
    return tuple(tab for tab in get_args(TabName) if tab != "batch" or not on_space())


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="VLM_DEMO_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    model: Annotated[tuple[str, ...], NoDecode] = ()
    catalog: Path | None = None
    adapter: str | None = None  # a LoRA for the first model
    server: str | None = None  # an OpenAI-compatible server that runs the models
    engine: EngineName = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    dtype: DtypeName = "auto"
    quantize: QuantizeName = "auto"
    cache_mb: NonNegativeFloat = Field(1024, description="Each model's caches; 0 turns them off")
    probe: bool = Field(True, description="An engine proves itself before it serves")
    trust_remote_code: bool = False
    any_model: bool | None = Field(
        None,
        description="Visitors may type any Hub id, unless `--model` or `--server` is given."
        " Unset: only on localhost, with no proxy",
    )
    memory_gb: PositiveFloat | None = Field(
        None, description="For all loaded models together. Unset: what is free"
    )

    detail: Detail | None = None
    max_tokens: int = Sampling.max_tokens
    temperature: float = Sampling.temperature
    top_p: float = Sampling.top_p
    seed: int | None = None
    system: str = ""
    pictures_only: bool = False
    prompts: Path | None = None  # replaces the reasoner's and the summariser's prompts
    summary_model: str | None = None
    auto_pages: PositiveInt = Field(
        8, description="Pages read when none are picked. Unset: 4 on a CPU"
    )
    embedder: str = Field(
        "ibm-granite/granite-embedding-107m-multilingual",
        description="A BERT or XLM-R embedder that pools its first token, or `none`",
    )
    reranker: str = Field(
        "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1",
        description="A BERT or XLM-R cross-encoder, or `none`",
    )
    reader: str = Field(
        "deepset/tinyroberta-squad2", description="Gives a second opinion in English, or `none`"
    )
    passages: NonNegativeInt | None = Field(
        None, description="Passages read in place of pages; 0 for whole pages. Unset: by model"
    )
    check_pictures: bool = Field(True, description="Check answers about pictures too, by OCR")
    docling: str = Field(
        "granite-docling-258m", description="Transcribes formulas and scanned tables, or `none`"
    )

    title: str = "vlm-demo"
    description: str = "Try a vision-language model on your own images, PDFs and videos."
    examples: Path | None = None  # an examples.toml that replaces ours
    tabs: Annotated[tuple[TabName, ...], NoDecode] = Field(
        default_factory=_default_tabs, min_length=1
    )

    # Spaces says where to listen through Gradio's own variable.
    host: str = Field(default_factory=lambda: os.environ.get("GRADIO_SERVER_NAME", "127.0.0.1"))
    port: int = Field(7860, ge=1, le=65535)
    data_dir: Path = Field(default_factory=lambda: user_data_path("vlm-demo", appauthor=False))
    root_path: str = ""  # where a reverse proxy shows the page: "" or "/like/this"
    auth: Annotated[tuple[SecretStr, ...], NoDecode] = ()  # each USER:PASSWORD
    api: bool = Field(
        default_factory=lambda: not on_space(), description="The API. Unset: on, except on a Space"
    )
    api_key: SecretStr | None = None
    web_urls: bool = Field(False, description="Web addresses in API requests")
    save: bool = Field(
        default_factory=lambda: not on_space(),
        description="Saved work. Unset: on, except on a Space",
    )

    limits: Limits = Field(default_factory=Limits)

    @model_validator(mode="before")
    @classmethod
    def _imply_models(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("model") or given.get("server"):
            return given
        if adapter := given.get("adapter"):  # it goes by its own name, and names its base
            return {**given, "model": (adapter,)}
        return {**given, "model": _ZERO_GPU_MODELS} if on_zero_gpu() else given

    @field_validator("model", mode="before")
    @classmethod
    def _split_names(cls, value: object) -> object:
        if isinstance(value, str):
            return tuple(name.strip() for name in value.split(",") if name.strip())
        return value

    @field_validator("tabs", mode="before")
    @classmethod
    def _split_tabs(cls, value: object) -> object:
        if isinstance(value, str):
            return tuple(dict.fromkeys(value.lower().replace(",", " ").split()))
        return value

    @field_validator("root_path")
    @classmethod
    def _check_root_path(cls, value: str) -> str:
        parts = [part for part in value.split("/") if part]
        if not all(re.fullmatch(r"[\w~@-][\w.~@-]*", part, re.ASCII) for part in parts):
            raise ValueError("give a path such as /demo")
        return "".join(f"/{part}" for part in parts)

    @field_validator("auth", mode="before")
    @classmethod
    def _split_logins(cls, value: object) -> object:
        """One a line, since a password may hold a comma or a space."""
        if isinstance(value, str):
            return tuple(filter(None, value.splitlines())) or (value,)
        return value

    @field_validator("auth")
    @classmethod
    def _check_logins(cls, logins: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
        pairs = [_user_and_password(login) for login in logins]
        if not all(user and password for user, password in pairs):
            raise ValueError("write USER:PASSWORD")
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a user is named twice")
        return logins

    @field_validator("api_key")
    @classmethod
    def _check_key(cls, key: SecretStr | None) -> SecretStr | None:
        """An empty key, as an unset shell variable gives, must not pass for a locked door."""
        if key is None:
            return None
        text = key.get_secret_value().strip()
        if not (text and text.isascii() and text.isprintable()):
            raise ValueError("use one or more printable ASCII characters")
        return SecretStr(text)

    @property
    def required_rounding(self) -> QuantizeName:
        """`auto` requires none: it rounds only where that proves itself."""
        return "none" if self.quantize == "auto" else self.quantize

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    @property
    def takes_typed_models(self) -> bool:
        if self.model or self.server is not None:
            return False
        private = self.is_loopback and not (self.root_path or on_space())
        return private if self.any_model is None else self.any_model

    @property
    def has_login(self) -> bool:
        """A key alone also locks the page, which then asks for it."""
        return bool(self.auth or self.api_key)

    @property
    def passwords(self) -> dict[str, str]:
        """By user name."""
        return dict(map(_user_and_password, self.auth))

    @property
    def chat_options(self) -> ChatOptions:
        sampling = Sampling(self.max_tokens, self.temperature, self.top_p, self.seed)
        return ChatOptions(sampling, self.detail, self.system, self.pictures_only)


def _user_and_password(login: SecretStr) -> tuple[str, str]:
    user, _, password = login.get_secret_value().partition(":")
    return user.strip(), password


def load_settings(**overrides: Any) -> Settings:
    """Read and check the settings. An override of None counts as not given."""
    given = {name: value for name, value in overrides.items() if value is not None}
    try:
        settings = Settings(**given)
    except ValidationError as error:
        raise InputError(_explain(error, given)) from error
    most = settings.limits.new_tokens
    if "max_tokens" not in settings.model_fields_set and settings.max_tokens > most:
        settings = settings.model_copy(update={"max_tokens": most})
    settings.chat_options.sampling.check(settings.limits)
    return settings


def _explain(error: ValidationError, given: dict[str, Any]) -> str:
    problem = error.errors()[0]
    name = next(part for part in reversed(problem["loc"]) if isinstance(part, str))
    prefix = "VLM_DEMO_LIMIT_" if error.title == Limits.__name__ else "VLM_DEMO_"
    where = name.replace("_", "-") if name in given else prefix + name.upper()
    advice = "use auto, cpu, mps, cuda or cuda:N" if name == "device" else problem["msg"]
    advice = advice.removeprefix("Value error, ")
    value = "That" if name in _SECRETS else repr(problem["input"])
    return f"{value} is not a valid {where}: {advice[0].lower()}{advice[1:]}."
