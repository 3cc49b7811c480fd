import pytest

from tests.support.fake_server import fake_server
from vlm_demo.backends.router import ModelRouter
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.settings import Settings


@pytest.fixture(autouse=True)
def _brief_pauses(monkeypatch):
    monkeypatch.setattr("vlm_demo.backends.remote.address.FIRST_PAUSE_S", 0.001)


@pytest.fixture
def server():
    with fake_server() as running:
        yield running


@pytest.fixture
def connect(server):
    """Makes a pool for the server; with catalog entries, for those alone unless told."""
    pools = []

    def make(*entries, **settings):
        settings = settings if entries else {"server": server.url, **settings}
        pools.append(ModelRouter(Catalog(Catalog.load().entries, entries), Settings(**settings)))
        return pools[-1]

    yield make
    for pool in pools:
        pool.close()


@pytest.fixture
def backend(connect):
    return connect().backend("big")
