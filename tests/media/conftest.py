import pytest

from vlm_demo.core.limits import Limits
from vlm_demo.media.pdf.workers import WorkerPool
from vlm_demo.media.reader import MediaReader


@pytest.fixture(scope="session")
def reader():
    shared = MediaReader(Limits())
    yield shared
    shared.close()


@pytest.fixture
def make_reader(monkeypatch):
    """Makes readers with their own limits and their own PDF workers."""
    monkeypatch.setattr("vlm_demo.media.reader.WorkerPool", WorkerPool)
    readers = []

    def make(**limits):
        readers.append(MediaReader(Limits(**limits)))
        return readers[-1]

    yield make
    for made in readers:
        made.close()
