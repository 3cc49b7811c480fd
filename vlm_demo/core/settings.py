"""The operator's settings: flags first, then `VLM_DEMO_<NAME>` variables, then defaults."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_data_path
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.core.options import ChatOptions, Detail, Sampling

DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
EngineName = Literal["auto", "reference", "fast"]
QuantizeName = Literal["none", "int8", "int4"]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="VLM_DEMO_", env_ignore_empty=True, frozen=True)

    model: Annotated[tuple[str, ...], NoDecode] = ()
    catalog: Path | None = None
    adapter: str | None = None  # a LoRA for the first model
    server: str | None = None  # an OpenAI-compatible server that runs the models
    engine: EngineName = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    dtype: DtypeName = "auto"
    quantize: QuantizeName = "none"
    cache_mb: NonNegativeFloat = 1024  # for each model on the fast engine
    trust_remote_code: bool = False
    memory_gb: PositiveFloat | None = None  # for all loaded models together; None: what is free

    detail: Detail | None = None
    max_tokens: int = Sampling.max_tokens
    temperature: float = Sampling.temperature
    top_p: float = Sampling.top_p
    seed: int | None = None
    system: str = ""
    pictures_only: bool = False
    prompts: Path | None = None  # replaces the reasoner's and the summariser's prompts
    summary_model: str | None = None
    auto_pages: PositiveInt = 8  # read when none are picked; unless it is set, fewer on a CPU
    reranker: str = "cross-encoder/ms-marco-MiniLM-L6-v2"  # a Hub id, a folder or "none"

    # Spaces says where to listen through Gradio's own variable.
    host: str = Field(default_factory=lambda: os.environ.get("GRADIO_SERVER_NAME", "127.0.0.1"))
    port: int = Field(7860, ge=1, le=65535)
    data_dir: Path = Field(default_factory=lambda: user_data_path("vlm-demo", appauthor=False))
    api_key: SecretStr | None = None
    web_urls: bool = False  # lets API requests name pictures and videos by a public web address
    save: bool = True  # keeps conversations in the data folder

    limits: Limits = Field(default_factory=Limits)

    @field_validator("model", mode="before")
    @classmethod
    def _split_names(cls, value: object) -> object:
        if isinstance(value, str):
            return tuple(name.strip() for name in value.split(",") if name.strip())
        return value

    @property
    def chat_options(self) -> ChatOptions:
        sampling = Sampling(self.max_tokens, self.temperature, self.top_p, self.seed)
        return ChatOptions(sampling, self.detail, self.system, self.pictures_only)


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
    name = str(problem["loc"][-1])
    prefix = "VLM_DEMO_LIMIT_" if error.title == Limits.__name__ else "VLM_DEMO_"
    where = name.replace("_", "-") if name in given else prefix + name.upper()
    advice = "use auto, cpu, mps, cuda or cuda:N" if name == "device" else problem["msg"]
    return f"{problem['input']!r} is not a valid {where}: {advice[0].lower()}{advice[1:]}."
