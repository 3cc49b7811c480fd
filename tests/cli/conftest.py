from types import SimpleNamespace

import pytest

from vlm_demo.cli.main import main


@pytest.fixture
def command(capfd):
    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
