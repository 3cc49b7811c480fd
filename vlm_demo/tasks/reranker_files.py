"""Where the reranker's files come from."""

from functools import partial
from pathlib import Path

from vlm_demo.core.errors import InputError
from vlm_demo.documents.search.reranker import Reranker

_NEEDED = ("config.json", "model.safetensors", "tokenizer.json")


def make_reranker(name: str) -> Reranker | None:
    return None if name.lower() == "none" else Reranker(partial(pull_reranker, name))


def pull_reranker(name: str) -> Path:
    """The folder of a Hub id or of a local copy. What is on disk needs no network."""
    if name.lower() == "none":
        raise InputError("The reranker is turned off; unset VLM_DEMO_RERANKER to download it.")
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    from vlm_demo.backends.checkpoints import hub

    with hub.explained(name):
        cached = [try_to_load_from_cache(name, file) for file in _NEEDED]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
        snapshot = hub.fetch(name, None, lambda folder: None)
        for file in snapshot.missing_weights():
            hf_hub_download(name, file, revision=snapshot.folder.name)
    return snapshot.folder
