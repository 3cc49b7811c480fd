"""Named models: the built-in list, and any that the operator adds from a TOML file."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError

from vlm_demo.core.errors import InputError
from vlm_demo.core.settings import QuantizeName
from vlm_demo.core.text import read_toml

PromptName = Literal["general", "olmocr-anchored", "olmocr-yaml", "olmocr-v4", "doctags"]

_BUILT_IN = Path(__file__).with_name("catalog.toml")
_FOLDERS = ("source", "processor", "adapter")
_FOR_LOCAL_MODELS = ("adapter", "quantize", "revision", "processor")
_SHOWN_ONLY_IF_SET = ("adapter", "quantize", "server", "server_key_env")


class HubId(str):
    """A source that a stranger named. It never stands for a folder on this machine."""


class ModelEntry(BaseModel):
    """Where a model comes from. The rest is for display: the checkpoint's config decides."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    source: str  # a Hub id or a folder
    revision: str | None = None
    processor: str | None = None  # a Hub id or a folder, when the source has no processor files
    adapter: str | None = None  # a PEFT LoRA: a Hub id or a folder
    quantize: QuantizeName | None = None  # in place of --quantize
    server: str | None = None  # an OpenAI-compatible server; the source is then its name there
    server_key_env: str | None = None  # the environment variable that holds that server's key
    family: str = ""
    billion_parameters: PositiveFloat | None = None
    download_gb: PositiveFloat | None = None
    licence: str = ""
    good_at: str = ""
    # Not for display. It marks the model as fit to transcribe; "general" is our own prompt.
    transcribe_prompt: PromptName | None = None

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        """A transcription resumes only for the same repr, so an unused field must not change it."""
        fields = super().__repr_args__()
        return [(key, value) for key, value in fields if value or key not in _SHOWN_ONLY_IF_SET]


class Catalog:
    def __init__(self, entries: Iterable[ModelEntry], added: Iterable[ModelEntry] = ()) -> None:
        self.added = list(added)  # the operator's own
        self._by_name = {entry.name.casefold(): entry for entry in [*entries, *self.added]}
        self._trusted: Collection[str | None] | None = None  # None: every name is the operator's

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._by_name

    def distrust_all_but(self, *names: str | None) -> None:
        """From now on, any other name that is not in the catalog was typed by a visitor."""
        self._trusted = names

    @classmethod
    def load(cls, extra_file: Path | None = None) -> "Catalog":
        return cls(_read(_BUILT_IN), _read(extra_file) if extra_file else [])

    @property
    def entries(self) -> list[ModelEntry]:
        return list(self._by_name.values())

    def resolve(self, name: str) -> ModelEntry:
        """The entry for a catalog name, Hub id or folder, under the name given."""
        typed = self._trusted is not None and name not in self._trusted
        known = self._by_name.get(name.casefold()) or self.describe(HubId(name) if typed else name)
        return known.model_copy(update={"name": name})

    def describe(self, source: str) -> ModelEntry:
        """A bare Hub id or folder borrows a description, but never an adapter or other setting."""
        plain = (entry for entry in self.entries if entry.source == source and _plain(entry))
        described = next(plain, ModelEntry(name="", source=""))
        return described.model_copy(update={"name": source, "source": source})  # keeps a HubId


def _plain(entry: ModelEntry) -> bool:
    return all(getattr(entry, key) is None for key in (*_FOR_LOCAL_MODELS, "server"))


def _read(path: Path) -> list[ModelEntry]:
    document = read_toml(path)
    tables = document.get("models")
    if set(document) != {"models"} or not isinstance(tables, dict) or not tables:
        raise InputError(f"{path} must hold only [models.NAME] tables, each with a source.")
    return [_entry(path, name, table) for name, table in tables.items()]


def _entry(path: Path, name: str, table: object) -> ModelEntry:
    if not isinstance(table, dict):
        raise InputError(f"{path}: models.{name} must be a table with a source.")
    if any(isinstance(value, dict) for value in table.values()):
        raise InputError(f'{path}: quote a name that holds a dot, as in [models."{name}.x"].')
    fields = {**table, "name": name}
    _check_agreement(f"{path}: model {name}", fields)
    for key in (*_FOLDERS, "server", "server_key_env"):
        value = fields.get(key)
        if isinstance(value, str) and not (value.strip() and value.isprintable()):
            raise InputError(
                f"{path}: model {name}, {key} is empty or holds a control character;"
                " write a Windows path in single quotes."
            )
        # A server's name for a model may be that of a folder here too.
        is_local = key in _FOLDERS and "server" not in fields
        if is_local and isinstance(value, str) and (path.parent / value).is_dir():
            fields[key] = str((path.parent / value).resolve())
    try:
        return ModelEntry(**fields)
    except ValidationError as error:
        problem = error.errors()[-1]
        cause = f"{problem['loc'][0]}: {problem['msg'].lower()}"
        raise InputError(f"{path}: model {name}, {cause}.") from error


def _check_agreement(where: str, fields: dict[str, Any]) -> None:
    if "server" not in fields:
        if "server_key_env" in fields:
            raise InputError(f"{where} has server_key_env but no server; add its address.")
    elif key := next((key for key in _FOR_LOCAL_MODELS if key in fields), None):
        raise InputError(
            f"{where} has both server and {key}; set the {key} on the server, and give the name"
            " that it is served under as source."
        )
