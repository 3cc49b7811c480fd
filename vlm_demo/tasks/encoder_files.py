"""Where the files of the small text models come from."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from vlm_demo.backends.progress import Progress
from vlm_demo.core.settings import Settings
from vlm_demo.documents.search.loader import Loader, Model, Report
from vlm_demo.documents.search.matcher import Embedder, Matcher, Reranker

_NEEDED = ("config.json", "model.safetensors", "tokenizer.json")


def make_matcher(settings: Settings) -> Matcher:
    return Matcher(
        make_loader("embedder", settings.embedder, partial(Embedder, name=settings.embedder)),
        make_loader("reranker", settings.reranker, Reranker),
    )


def make_loader(title: str, name: str, build: Callable[[Path], Model]) -> Loader[Model] | None:
    return None if name.lower() == "none" else Loader(title, partial(pull_encoder, name), build)


def pull_encoder(name: str, report: Report = lambda _: None) -> Path:
    """The folder of a Hub id or of a local copy. What is on disk needs no network."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    from huggingface_hub import try_to_load_from_cache

    from vlm_demo.backends.checkpoints import downloads, hub

    with hub.explained(name):
        cached = [try_to_load_from_cache(name, file) for file in _NEEDED]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    snapshot = hub.fetch(name, with_code=False)  # never run, and a mirror may not serve it
    downloads.fetch_weights(snapshot, Progress(name, report))
    return snapshot.folder
