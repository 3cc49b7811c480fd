"""What a batch run asks of the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from vlm_demo.backends.contract import Backend, PromptTurn, Request
from vlm_demo.backends.families import traits_named
from vlm_demo.backends.router import ModelRouter
from vlm_demo.core.errors import InputError
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.core.settings import Settings
from vlm_demo.tasks.batch.lines import RESERVED
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.schema import to_schema
from vlm_demo.tasks.reason.prompts import Prompts

# The system prompts that LlamaFactory's templates add, which its fine-tunes expect.
_VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives"
    " helpful, detailed, and polite answers to the user's questions."
)
_SYSTEM_PROMPTS = {
    **dict.fromkeys(["llava", "llava_next"], _VICUNA),
    **dict.fromkeys(["llava_next_qwen", "qwen2_vl"], "You are a helpful assistant."),
    **dict.fromkeys(["llava_next_llama3", "llava_next_mistral", "llava_next_yi"], ""),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_nothink"], ""),
}


@dataclass(frozen=True)
class BatchOptions:
    model: str
    chat: ChatOptions = field(default_factory=ChatOptions)
    mode: Literal["direct", "reason"] = "direct"
    instruction: str = ""
    fields: tuple[Field, ...] = ()
    summary_model: str | None = None
    prompts: Prompts = field(default_factory=Prompts)
    chains: int = 1
    pages: str | None = None
    password: str | None = field(default=None, repr=False)
    passwords: Mapping[Path, str] = field(default_factory=dict, repr=False)  # a file's own

    def __post_init__(self) -> None:
        if self.fields and self.mode == "reason":
            raise InputError("Fields are read in direct mode only.")
        for name in filter(RESERVED.__contains__, self.field_names):
            raise InputError(
                f"The output has its own column {name}; name the field {name.title()} instead."
            )

    @property
    def field_names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.fields)

    @property
    def about(self) -> str:
        """What tells this run from others, in a report."""
        detail = f"{self.chat.detail} detail" * bool(self.chat.detail)
        texts = (f"“{text[:80]}”" for text in (self.instruction, self.chat.system) if text)
        return " · ".join(filter(None, [self.model, self.mode, detail, *texts]))

    @property
    def models(self) -> list[str]:
        summariser = self.summary_model if self.mode == "reason" else None
        return [self.model, summariser] if summariser else [self.model]

    @property
    def answers_per_row(self) -> int:
        return 2 + self.chains if self.mode == "reason" else 1

    def chat_for(self, system: str) -> ChatOptions:
        """A row's own system prompt comes before the run's."""
        return replace(self.chat, system=system or self.chat.system)


def deciding_settings(
    options: BatchOptions, settings: Settings, pool: ModelRouter
) -> dict[str, Any]:
    """Whatever decides the answers, under the name that a user knows it by."""
    entries = [pool.resolve(name) for name in options.models]
    chat, prompts, usual = options.chat, options.prompts, vars(Sampling())
    return {
        "model": [
            (_version(e.source), e.revision, _version(e.processor), e.quantize) for e in entries
        ],
        "adapter": [pool.adapter_identity(name) for name in options.models],
        "server": [settings.server, *(entry.server for entry in entries)],
        "device": pool.hardware.device,  # the default detail and dtype follow it
        **{name: getattr(settings, name) for name in ("engine", "dtype", "auto_pages")},
        "quantize": settings.required_rounding,
        **({} if settings.passages is None else {"passages": settings.passages}),
        **{name: value for name, value in vars(chat.sampling).items() if value != usual[name]},
        **{name: getattr(chat, name) for name in ("detail", "system", "pictures_only")},
        **{name: getattr(options, name) for name in ("mode", "instruction", "pages", "chains")},
        "fields": options.field_names,
        "field_types": to_schema(options.fields),
        # Our own prompts may improve from one release to the next.
        "prompts": None if prompts == Prompts() else (prompts.reasoner, prompts.summariser),
    }


def _version(source: str | None) -> object:
    """A folder is another model once training has written to it again."""
    if not (source and Path(source).is_dir()):
        return source
    folder = Path(source).resolve()
    weights = (path for path in sorted(folder.iterdir()) if path.suffix in (".safetensors", ".bin"))
    return str(folder), [(path.name, path.stat().st_mtime_ns) for path in weights if path.exists()]


def system_of_template(name: str) -> str:
    if name not in _SYSTEM_PROMPTS:
        raise InputError(
            f"--template takes {', '.join(_SYSTEM_PROMPTS)}. For any other, leave it out and give"
            " its system prompt with --system: the checkpoint's own chat template does the rest."
        )
    return _SYSTEM_PROMPTS[name]


def system_for_model(backend: Backend) -> str:
    """What LlamaFactory would add and the checkpoint's own template does not."""
    prompt = backend.prepare(Request((PromptTurn("user", ("Hello",)),), "low")).prompt
    is_vicuna = traits_named(backend.spec.family).vicuna_prompt and backend.spec.engine == "server"
    return _VICUNA if is_vicuna or prompt.rstrip().endswith("ASSISTANT:") else ""
