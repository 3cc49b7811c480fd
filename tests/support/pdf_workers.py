"""One set of PDF workers for many commands, each of which would otherwise start its own."""

from types import SimpleNamespace

import pytest

from vlm_demo.core.limits import Limits
from vlm_demo.media.reader import MediaReader


@pytest.fixture(scope="module", autouse=True)
def shared_pdf_workers():
    """Import it into a module whose tests keep the default limits on files."""
    reader = MediaReader(Limits())
    lent = SimpleNamespace(open=reader.open, close=lambda: None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vlm_demo.prompt.files.MediaReader", lambda limits: lent)
        yield
    reader.close()
