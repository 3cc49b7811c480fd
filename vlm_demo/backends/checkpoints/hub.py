"""The Hugging Face Hub and its cache on disk. Weights themselves go through `transfer.py`."""

import errno
import json
import logging
import os
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars

from vlm_demo.backends.checkpoints import layout
from vlm_demo.core.errors import ModelError, UnusableModelError, VlmDemoError, first_line

_TIMEOUT_S = 15


class NotOnHubError(UnusableModelError):
    """The Hub shows no repository of this name."""


class OnlyAnAdapterError(UnusableModelError):
    """The repository that was asked for as a model holds an adapter."""


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint or an adapter whose small files are on disk. Its weights may not be."""

    folder: Path
    weights: dict[str, int]  # the size of each file
    repo: str | None = None  # None for a folder of the user's own
    declared_parameters: int | None = None
    tower: "Snapshot | None" = None  # a vision tower that its own weights are not known to include
    adapter: "Snapshot | None" = None

    @classmethod
    def on_disk(
        cls, folder: Path, repo: str | None = None, kind: layout.Kind = layout.CHECKPOINT
    ) -> "Snapshot":
        paths = [folder / name for name in kind.weight_files(folder, None)]
        return cls(folder, {p.name: p.stat().st_size if p.is_file() else 0 for p in paths}, repo)

    @property
    def config_folder(self) -> Path:
        return layout.config_folder(self.folder, self.adapter.folder if self.adapter else None)

    def missing_weights(self) -> list[str]:
        return [name for name in self.weights if not layout.is_whole(self.folder / name)]

    def is_complete(self) -> bool:
        whole = bool(self.weights) and not self.missing_weights()
        return whole and all(part.is_complete() for part in (self.tower, self.adapter) if part)

    def parameters(self) -> int:
        own = layout.count_parameters(self.folder, self.weights, self.declared_parameters)
        return own + (self.tower.parameters() if self.tower else 0)


def cached(
    repo: str, revision: str | None, kind: layout.Kind = layout.CHECKPOINT
) -> Snapshot | None:
    """What the cache holds, if that includes every small file. Never touches the network."""
    config = hf.try_to_load_from_cache(repo, kind.config, revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    with suppress(OSError, ValueError, KeyError):
        receipt = json.loads(_receipt_path(repo, folder, kind).read_bytes())
        if all((folder / name).is_file() for name in receipt["files"]):
            return Snapshot(folder, receipt["weights"], repo, receipt["parameters"])
    # Without a receipt, another program filled the cache, perhaps only in part.
    snapshot = Snapshot.on_disk(folder, repo, kind)
    if kind is layout.ADAPTER:  # only the Hub can say whether it has further files
        return snapshot if snapshot.is_complete() and constants.HF_HUB_OFFLINE else None
    usable = snapshot.is_complete() and not layout.missing_processor_parts(folder)
    return snapshot if usable else None


def fetch(
    repo: str,
    revision: str | None,
    check: Callable[[Path], None],
    kind: layout.Kind = layout.CHECKPOINT,
) -> Snapshot:
    """Download all but the weights. `check` sees the folder once it holds the config."""
    with explained(repo):
        info = hf.HfApi().model_info(
            repo, revision=revision, files_metadata=True, timeout=_TIMEOUT_S
        )
        sizes = {file.rfilename: file.size for file in info.siblings or ()}
        _check_kind(repo, kind, sizes)
        # Asking by revision records the commit behind it, which pins the other files.
        folder = Path(hf.hf_hub_download(repo, kind.config, revision=revision)).parent
        check(folder)
        files = list(filter(layout.is_small_file, sizes))
        for name in files:
            hf.hf_hub_download(repo, name, revision=folder.name)
        weights = kind.weight_files(folder, sizes)
        if absent := [name for name in weights if name not in sizes]:
            raise UnusableModelError(f"{repo} lacks its own {absent[0]}; choose another model.")
        snapshot = Snapshot(
            folder,
            {name: sizes[name] or _ask_size(repo, folder.name, name) for name in weights},
            repo,
            info.safetensors.total if info.safetensors else None,
        )
    _write_receipt(_receipt_path(repo, folder, kind), snapshot, files)
    return snapshot


def _check_kind(repo: str, kind: layout.Kind, files: Collection[str]) -> None:
    is_adapter = layout.ADAPTER_CONFIG in files
    if kind is layout.ADAPTER:
        if not is_adapter:
            raise UnusableModelError(
                f"{repo} has no {kind.config}, so it is not an adapter; if it is a whole model,"
                " give it as --model."
            )
    elif is_adapter and not any(name in files for name in layout.WEIGHT_ENTRIES):
        raise OnlyAnAdapterError(f"{repo} holds only an adapter; name a whole model.")
    elif kind.config not in files:
        raise UnusableModelError(
            f"{repo} has no config.json, so it is not a whole transformers checkpoint;"
            " name the model that it was made from."
        )


def _ask_size(repo: str, commit: str, name: str) -> int:
    """Some mirrors list files without their sizes."""
    url = hf.hf_hub_url(repo, name, revision=commit)
    return hf.get_hf_file_metadata(url, timeout=_TIMEOUT_S).size or 0


def _receipt_path(repo: str, folder: Path, kind: layout.Kind) -> Path:
    """The cache cannot tell a file not yet fetched from one that does not exist; a receipt can."""
    storage = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
    return storage / f".vlm-demo-{'adapter-' if kind is layout.ADAPTER else ''}{folder.name}.json"


def _write_receipt(path: Path, snapshot: Snapshot, files: list[str]) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    facts = {"weights": snapshot.weights, "parameters": snapshot.declared_parameters}
    with suppress(OSError):  # a read-only cache still works
        draft.write_text(json.dumps({"files": files, **facts}))
        draft.replace(path)


def forget(repo: str, folder: Path) -> None:
    """Make the next start ask the Hub again."""
    for kind in (layout.CHECKPOINT, layout.ADAPTER):
        with suppress(OSError):
            _receipt_path(repo, folder, kind).unlink()


@contextmanager
def explained(repo: str) -> Iterator[None]:
    """Keep the Hub's client quiet, and turn its exceptions into one line."""
    if "HF_HUB_VERBOSITY" not in os.environ:
        logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    if constants.HF_HUB_DISABLE_PROGRESS_BARS is None:
        disable_progress_bars()
    try:
        yield
    except VlmDemoError:
        raise
    except Exception as error:
        raise _explain(repo, error) from error


def _explain(repo: str, error: BaseException) -> ModelError:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_reply(repo, error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return ModelError(
            f"{repo} is not downloaded; unset HF_HUB_OFFLINE, or name a local folder."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return ModelError(
            f"{repo} cannot be saved in {constants.HF_HUB_CACHE}: {error.strerror};"
            " set HF_HOME to a writable folder with room."
        )
    return ModelError(
        f"{repo} could not be downloaded: the connection to the Hub failed or was cut off"
        f" ({first_line(error)}); check the network and try again, or name a local folder."
    )


def _explain_reply(repo: str, error: errors.HfHubHTTPError) -> ModelError:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return ModelError(
            f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, then {log_in}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return UnusableModelError(f"{repo} has no such revision on the Hub; check the catalog.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return ModelError(f"A file of {repo} is no longer on the Hub; try again.")
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return NotOnHubError(
            f"{repo} is neither a folder nor a model on the Hub; if it is private, {log_in}."
        )
    if status in (401, 403):
        return ModelError(
            f"The Hub refused access to {repo} (HTTP {status}); {log_in}, or choose another model."
        )
    return ModelError(f"The Hub answered HTTP {status} for {repo}; try again later.")
