from tests.backends.conftest import _quick_collections, hub, make_pool

__all__ = ["_quick_collections", "hub", "make_pool"]
