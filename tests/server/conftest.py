from tests.ui.conftest import browser

__all__ = ["browser"]
