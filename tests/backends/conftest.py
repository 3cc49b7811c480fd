import gc

import pytest
from huggingface_hub import hf_hub_download

from tests.support.hub import mock_hub
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.settings import Settings


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each load and unload collects garbage, and need not walk what earlier tests imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "hub-cache") as mock:
        yield mock


@pytest.fixture
def quick_downloads(monkeypatch):
    """In this process, for tests of what is downloaded and not of how."""

    def download(snapshot, names, _tick):
        for name in names:
            hf_hub_download(snapshot.repo, name, revision=snapshot.folder.name)

    monkeypatch.setattr("vlm_demo.backends.checkpoints.hub.download", download)


@pytest.fixture
def make_pool(hub):
    """Makes pools that know the built-in models and any given, and can reach only the mock Hub.

    The probe takes longer than most tests, so those that need it ask for it.
    """
    pools = []

    def make(*entries, **settings):
        catalog = Catalog([*Catalog.load().entries, *entries])
        pools.append(ModelPool(catalog, Settings(**{"device": "cpu", "probe": False, **settings})))
        return pools[-1]

    yield make
    for pool in pools:
        pool.close()
