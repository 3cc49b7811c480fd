"""What a batch run asks of the model."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from vlm_demo.backends.pool import ModelPool
from vlm_demo.core.errors import InputError
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.core.settings import Settings
from vlm_demo.tasks.batch.fields import fields_request, fields_schema
from vlm_demo.tasks.reasoning.prompts import Prompts

Mode = Literal["direct", "reason"]


@dataclass(frozen=True)
class BatchOptions:
    model: str
    chat: ChatOptions = field(default_factory=ChatOptions)
    mode: Mode = "direct"
    instruction: str = ""
    fields: tuple[str, ...] = ()
    summary_model: str | None = None
    prompts: Prompts = field(default_factory=Prompts)
    chains: int = 1
    pages: str | None = None
    password: str | None = field(default=None, repr=False)
    passwords: Mapping[Path, str] = field(default_factory=dict, repr=False)  # a file's own

    def __post_init__(self) -> None:
        if self.fields and self.mode == "reason":
            raise InputError("Fields are read in direct mode only.")

    @property
    def addition(self) -> str:
        """What follows each question."""
        request = fields_request(self.fields) if self.fields else ""
        return "\n".join(filter(None, [self.instruction, request]))

    @property
    def models(self) -> list[str]:
        summariser = self.summary_model if self.mode == "reason" else None
        return [self.model, summariser] if summariser else [self.model]

    @property
    def answers_per_row(self) -> int:
        return 2 + self.chains if self.mode == "reason" else 1

    def chat_for(self, system: str) -> ChatOptions:
        """A row's own system prompt comes before the run's."""
        sampling = self.chat.sampling
        if self.fields:
            sampling = replace(sampling, json_schema=fields_schema(self.fields))
        return replace(self.chat, sampling=sampling, system=system or self.chat.system)


def deciding_settings(options: BatchOptions, settings: Settings, pool: ModelPool) -> dict[str, Any]:
    """Whatever decides the answers, under the name that a user knows it by."""
    entries = [pool.resolve(name) for name in options.models]
    chat, usual = options.chat, vars(Sampling())
    return {
        "model": [
            (_version(e.source), e.revision, _version(e.processor), e.quantize) for e in entries
        ],
        "adapter": [pool.adapter_identity(name) for name in options.models],
        "server": [settings.server, *(entry.server for entry in entries)],
        "device": pool.hardware.device,  # the default detail and dtype follow it
        **{name: getattr(settings, name) for name in ("engine", "dtype", "quantize", "auto_pages")},
        **{name: value for name, value in vars(chat.sampling).items() if value != usual[name]},
        **{name: getattr(chat, name) for name in ("detail", "system", "pictures_only")},
        **{name: getattr(options, name) for name in ("mode", "instruction", "fields", "pages")},
        "chains": options.chains,
        "prompts": (options.prompts.reasoner, options.prompts.summariser),
    }


def fingerprints(settings: dict[str, Any]) -> dict[str, str]:
    """Digests only, since a server's address may hold a password."""
    return {
        name: hashlib.sha256(ascii(v).encode()).hexdigest()[:16] for name, v in settings.items()
    }


def _version(source: str | None) -> object:
    """A folder is another model once training has written to it again."""
    if not (source and Path(source).is_dir()):
        return source
    folder = Path(source).resolve()
    weights = (path for path in sorted(folder.iterdir()) if path.suffix in (".safetensors", ".bin"))
    return str(folder), [(path.name, path.stat().st_mtime_ns) for path in weights if path.exists()]
