from tests.backends.conftest import hub, make_pool

__all__ = ["hub", "make_pool"]
