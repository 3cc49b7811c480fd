from types import SimpleNamespace

import pytest

from vlm_demo.core.catalog import Catalog
from vlm_demo.core.settings import Settings
from vlm_demo.tasks.transcribe.task import Transcriber


@pytest.fixture
def transcriber(user_files):
    """`backend` opens a model by its name."""
    made = []

    def make(backend=None, adapter=""):
        models = SimpleNamespace(
            resolve=Catalog.load().resolve, backend=backend, adapter_identity=lambda _: adapter
        )
        made.append(Transcriber(user_files, models, Settings(docling="granite-docling-258m")))
        return made[-1]

    yield make
    for each in made:
        each.close()
