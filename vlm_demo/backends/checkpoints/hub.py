"""From the name of a folder or a Hub repository to its files. Free of torch.

Weights are downloaded by this module in a child process, which is the only way to stop at any
moment: the Hub's client has no cancel, and may be blocked on a dead connection or in native code.
"""

import errno
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import disable_progress_bars, tqdm, validate_repo_id

from vlm_demo.backends.checkpoints import layout
from vlm_demo.backends.progress import POLL_S
from vlm_demo.core.catalog import HubId
from vlm_demo.core.errors import ModelError, UnusableModelError, VlmDemoError, first_line

Check = Callable[[Path], None]

_TIMEOUT_S = 15
_GRACE_S = 2  # for a stopped download to remove its half-written file


class UnknownSourceError(UnusableModelError):
    """Neither a folder nor a repository; perhaps a mistyped catalog name."""


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint or an adapter whose small files are on disk. Its weights may not be."""

    folder: Path
    weights: dict[str, int]  # the size of each file
    repo: str | None = None  # None for a folder of the user's own
    declared_parameters: int | None = None
    is_adapter: bool = False
    tower: "Snapshot | None" = None  # a vision tower that its own weights are not known to include
    adapter: "Snapshot | None" = None

    @classmethod
    def on_disk(cls, folder: Path, repo: str | None = None, is_adapter: bool = False) -> "Snapshot":
        paths = [folder / name for name in _kind(is_adapter).weight_files(folder, None)]
        sizes = {path.name: path.stat().st_size if path.is_file() else 0 for path in paths}
        return cls(folder, sizes, repo, is_adapter=is_adapter)

    @property
    def title(self) -> str:
        return self.repo or str(self.folder)

    @property
    def parts(self) -> list["Snapshot"]:
        return [part for part in (self.adapter, self, self.tower) if part]

    @property
    def config_folder(self) -> Path:
        return layout.config_folder(self.folder, self.adapter.folder if self.adapter else None)

    def missing_weights(self) -> list[str]:
        return [name for name in self.weights if not layout.is_whole(self.folder / name)]

    def is_complete(self) -> bool:
        return all(part.weights and not part.missing_weights() for part in self.parts)

    def parameters(self) -> int:
        own = layout.count_parameters(self.folder, self.weights, self.declared_parameters)
        return own + (self.tower.parameters() if self.tower else 0)


def local_folder(source: str) -> Path | None:
    with suppress(OSError, RuntimeError, ValueError):  # too long, an unknown ~user, a NUL
        if source and not isinstance(source, HubId) and Path(source).expanduser().is_dir():
            return Path(source).expanduser().resolve()
    return None


def is_hub_id(source: str) -> bool:
    with suppress(errors.HFValidationError):
        validate_repo_id(source)
        return re.fullmatch(r"[!-~]+/[!-~]+", source) is not None
    return False


def named_by(folder: Path, name: str) -> str:
    """The source that a file in `folder` means. One from the Hub has no say over this machine."""
    if folder.match("models--*/snapshots/*"):
        return HubId(name)
    return str(local_folder(str(folder / name)) or local_folder(name) or name)


def find(source: str, revision: str | None = None) -> Snapshot | None:
    """What is already on disk. Never touches the network, and never raises."""
    with suppress(ModelError, OSError):
        return fetch(source, revision, online=False)
    return None


def fetch(
    source: str,
    revision: str | None = None,
    check: Check = lambda _: None,
    *,
    as_adapter: bool = False,
    online: bool = True,
    with_code: bool = True,
) -> Snapshot:
    """All but the weights. `check` may refuse a checkpoint as soon as its config is on disk.

    A source that holds both a checkpoint and an adapter is the checkpoint, unless `as_adapter`.
    """
    if folder := local_folder(source):
        files = [path.name for path in folder.iterdir()]
        snapshot = Snapshot.on_disk(folder, is_adapter=as_adapter or _only_an_adapter(files))
    elif not is_hub_id(source):
        raise _not_a_source(source)
    elif cached := _cached(source, revision, as_adapter) or _cached(source, revision, True):
        snapshot = cached
    elif online:
        with explained(source):
            return _fetch_small_files(source, revision, check, as_adapter, with_code)
    else:
        raise ModelError(f"{source} is not downloaded.")
    if online and not snapshot.is_adapter:
        check(snapshot.folder)
    return snapshot


def _kind(is_adapter: bool) -> layout.Kind:
    return layout.ADAPTER if is_adapter else layout.CHECKPOINT


def _only_an_adapter(files: Collection[str]) -> bool:
    return layout.ADAPTER_CONFIG in files and not set(layout.WEIGHT_ENTRIES) & set(files)


def _not_a_source(source: str) -> UnusableModelError:
    shown = source if source.isprintable() and 0 < len(source) < 300 else repr(source[:80])
    if re.match(r"https?://", source):
        return UnusableModelError(f"{shown} is an address; give the Hub id alone, as owner/name.")
    if isinstance(source, HubId):
        return UnknownSourceError(f"{shown} is not a Hub id, which looks like owner/name.")
    if os.path.isfile(source):  # noqa: PTH113 - unlike Path's, it never raises
        return UnusableModelError(f"{shown} is a file; name the folder with {layout.CONFIG} in it.")
    if re.search(r"[/\\]", source):
        return UnusableModelError(f"The model folder {shown} does not exist; check the path.")
    return UnknownSourceError(f"{shown} is not a catalog name, a folder or a Hub id (owner/name).")


def no_config(where: Path | str, is_adapter: bool) -> UnusableModelError:
    """`where` is a folder or a repository."""
    inner = sorted(where.glob("*/*config.json")) if isinstance(where, Path) else []
    if inner:  # a trainer's output folder
        advice = f"did you mean {inner[-1].parent}?"
    elif is_adapter:
        advice = "name the adapter as peft saved it, or give a whole model as --model."
    else:
        advice = "name a whole transformers checkpoint, such as the one that it was made from."
    return UnusableModelError(f"{where} has no {_kind(is_adapter).config}; {advice}")


def _cached(repo: str, revision: str | None, is_adapter: bool) -> Snapshot | None:
    """What the cache holds, if that includes every small file."""
    config = hf.try_to_load_from_cache(repo, _kind(is_adapter).config, revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    with suppress(OSError, ValueError, KeyError):
        receipt = json.loads(_receipt(folder, is_adapter).read_bytes())
        if all((folder / name).is_file() for name in receipt["files"]):
            return Snapshot(folder, receipt["weights"], repo, receipt["parameters"], is_adapter)
    # Without a receipt, another program filled the cache, perhaps only in part.
    snapshot = Snapshot.on_disk(folder, repo, is_adapter)
    # Only the Hub can say whether an adapter has further files.
    enough = constants.HF_HUB_OFFLINE if is_adapter else not layout.missing_processor_parts(folder)
    return snapshot if enough and snapshot.is_complete() else None


def _receipt(folder: Path, is_adapter: bool) -> Path:
    """The cache cannot tell a file not yet fetched from one that does not exist; a receipt can."""
    return folder.parents[1] / f".vlm-demo-{'adapter-' if is_adapter else ''}{folder.name}.json"


def _fetch_small_files(
    repo: str, revision: str | None, check: Check, as_adapter: bool, with_code: bool
) -> Snapshot:
    info = hf.HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=_TIMEOUT_S)
    sizes = {file.rfilename: file.size for file in info.siblings or ()}
    is_adapter = as_adapter or _only_an_adapter(sizes)
    kind = _kind(is_adapter)
    if kind.config not in sizes:
        raise no_config(repo, is_adapter)
    # Asking by revision records the commit behind it, which pins the other files.
    folder = Path(hf.hf_hub_download(repo, kind.config, revision=revision)).parent
    if not is_adapter:
        check(folder)
    files = [n for n in sizes if layout.is_small_file(n) and (with_code or not n.endswith(".py"))]
    for name in files:
        hf.hf_hub_download(repo, name, revision=folder.name)
    weights = {}
    for name in kind.weight_files(folder, sizes):
        if name not in sizes:
            raise UnusableModelError(f"{repo} lacks its own {name}; choose another model.")
        url = hf.hf_hub_url(repo, name, revision=folder.name)  # some mirrors list no sizes
        weights[name] = sizes[name] or hf.get_hf_file_metadata(url, timeout=_TIMEOUT_S).size or 0
    parameters = info.safetensors.total if info.safetensors else None
    receipt = _receipt(folder, is_adapter)
    with suppress(OSError):  # a read-only cache still works
        draft = receipt.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(json.dumps({"files": files, "weights": weights, "parameters": parameters}))
        draft.replace(receipt)
    return Snapshot(folder, weights, repo, parameters, is_adapter)


def download(snapshot: Snapshot, names: list[str], tick: Callable[[int], None]) -> None:
    """Calls `tick` often with the bytes received so far; it may raise to stop the download."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "HF_ENDPOINT": constants.ENDPOINT,
        "HF_HUB_CACHE": str(constants.HF_HUB_CACHE),
        "HF_HUB_OFFLINE": str(int(constants.HF_HUB_OFFLINE)),
    }
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, snapshot.title, snapshot.folder, *names],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        encoding="utf-8",
        env=environment,
        start_new_session=True,  # Ctrl-C is for the parent to act on
    ) as child:  # leaving this closes its output, which stops it
        for line in map(str.strip, child.stdout or ()):
            if line.isdigit():
                tick(int(line))
            elif line.startswith("error: "):
                with suppress(OSError):  # the repository may have moved on, so ask again next time
                    _receipt(snapshot.folder, snapshot.is_adapter).unlink()
                raise ModelError(line.removeprefix("error: "))


class _Meter(tqdm):
    """Stands in for the client's progress bar, and counts across files."""

    received = 0

    def __init__(self, **_: object) -> None:
        super().__init__(disable=True)

    def update(self, n: float | None = 1) -> None:
        _Meter.received += int(n or 0)

    def update_transfer(self, *_: object, **__: object) -> None:
        """Having this method stops the client from counting network bytes in `update` too."""

    set_transfer_postfix_str = update_transfer


def _tell_parent(line: object) -> None:
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


def _report_while_heard() -> None:
    with suppress(OSError):
        while True:
            _tell_parent(_Meter.received)
            time.sleep(POLL_S)
    os.kill(os.getpid(), signal.SIGINT)  # the client cleans up after a KeyboardInterrupt
    time.sleep(_GRACE_S)
    os._exit(1)


def _download_here(repo: str, folder: str, *names: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_report_while_heard, daemon=True).start()
    try:
        with explained(repo):
            for name in names:
                damaged, commit = Path(folder, name).exists(), Path(folder).name
                hf.hf_hub_download(
                    repo, name, revision=commit, force_download=damaged, tqdm_class=_Meter
                )
        _tell_parent(_Meter.received)
    except ModelError as error:
        _tell_parent(f"error: {error}")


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
    except errors.LocalEntryNotFoundError as error:
        raise _explain(repo, error.__cause__ or error) from error
    except Exception as error:
        raise _explain(repo, error) from error


def _explain(repo: str, error: BaseException) -> ModelError:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    match error:
        case errors.GatedRepoError():
            problem = f"is gated: accept its terms at https://huggingface.co/{repo}; then {log_in}"
        case errors.RevisionNotFoundError():
            return UnusableModelError(f"{repo} has no such revision on the Hub; check the catalog.")
        case errors.RemoteEntryNotFoundError():
            problem = "has lost a file on the Hub; try again"
        case _ if status == 404 or isinstance(error, errors.RepositoryNotFoundError):
            what = "not" if isinstance(repo, HubId) else "neither a folder nor"
            return UnknownSourceError(
                f"{repo} is {what} a model on the Hub; if it is private, {log_in}."
            )
        case _ if status in (401, 403):
            problem = f"was refused by the Hub (HTTP {status}); {log_in}, or choose another model"
        case _ if status:
            problem = f"could not be downloaded: the Hub answered HTTP {status}; try again later"
        case errors.OfflineModeIsEnabled():
            problem = "is not downloaded; unset HF_HUB_OFFLINE, or name a local folder"
        case OSError(errno=errno.ENOSPC | errno.EACCES | errno.EROFS):
            problem = (
                f"cannot be saved in {constants.HF_HUB_CACHE}: {error.strerror};"
                " set HF_HOME to a writable folder with room"
            )
        case _:
            problem = (
                "could not be downloaded: the connection to the Hub failed or was cut off"
                f" ({first_line(error)}); check the network and try again, or name a local folder"
            )
    return ModelError(f"{repo} {problem}.")


if __name__ == "__main__":
    _download_here(*sys.argv[1:])
