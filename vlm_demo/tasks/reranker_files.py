"""Where the reranker's files come from."""

from functools import partial
from pathlib import Path

from vlm_demo.backends.imports import IMPORTING
from vlm_demo.core.errors import InputError
from vlm_demo.documents.search.reranker import Reranker


def make_reranker(name: str) -> Reranker | None:
    return None if name.lower() == "none" else Reranker(partial(pull_reranker, name), IMPORTING)


def pull_reranker(name: str) -> Path:
    """The folder of a Hub id or of a local copy. What is on disk needs no network."""
    if name.lower() == "none":
        raise InputError("The reranker is turned off; unset VLM_DEMO_RERANKER to download it.")
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    from huggingface_hub import hf_hub_download

    from vlm_demo.backends.checkpoints import hub

    with hub.explained(name):
        snapshot = hub.cached(name, None) or hub.fetch(name, None, lambda folder: None)
        for file in snapshot.missing_weights():
            hf_hub_download(name, file, revision=snapshot.folder.name)
    return snapshot.folder
