from types import SimpleNamespace

import pytest

from tests.support.scripted import ScriptedBackend
from vlm_demo.cli.main import main


@pytest.fixture
def command(capfd):
    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def model(monkeypatch):
    """Stands in for every local model."""
    backend = ScriptedBackend()
    monkeypatch.setattr("vlm_demo.backends.local.pool.ModelPool.backend", lambda *_: backend)
    return backend
