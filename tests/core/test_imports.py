import builtins
import gc
import sys
from importlib import import_module

import pytest

from vlm_demo.core import imports

FILES = {
    "heavy/__init__.py": "from heavy.kinds import Kind\nSIZE = 3",
    "heavy/kinds.py": "class Kind:\n    name = 'kind'",
    "light/extra.py": "WORD = 'extra'",
    "light/needed.py": "WORD = 'needed'",
    "light/__init__.py": """
import heavy
from heavy.kinds import Kind
from . import extra, needed

def is_kind(thing: Kind | None) -> bool:
    return isinstance(thing, (Kind, int))
""",
    "other.py": "from heavy import Kind",
}


@pytest.fixture(autouse=True)
def _packages(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(builtins, "__import__", builtins.__import__)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    imports.defer({"light": ["heavy", "light.extra"]})
    yield
    for name in [name for name in sys.modules if name.split(".")[0] in ("heavy", "light", "other")]:
        del sys.modules[name]


def test_a_deferred_module_waits_for_its_first_use():
    light = import_module("light")
    assert (light.is_kind(1), light.is_kind("a"), light.needed.WORD) == (True, False, "needed")
    assert {"heavy", "light.extra"}.isdisjoint(sys.modules)
    assert (light.extra.WORD, light.heavy.SIZE, light.Kind.name) == ("extra", 3, "kind")


def test_a_stand_in_does_for_the_class():
    light = import_module("light")

    class Child(light.Kind):
        pass

    assert light.is_kind(light.Kind()) and light.is_kind(Child())
    assert issubclass(Child, light.Kind)


def test_other_packages_get_the_real_thing():
    import_module("light")
    assert isinstance(import_module("other").Kind, type)


def test_a_member_is_replaced_before_anyone_takes_it():
    imports.replace({"heavy.kinds.Kind": lambda real: real.name})
    assert import_module("other").Kind == "kind"


def test_one_module_is_made_to_precede_another():
    imports.precede("other", ["light.extra"])
    assert "light.extra" not in sys.modules
    import_module("other")
    assert "light.extra" in sys.modules


def test_another_programs_collector_is_left_alone():
    frozen = gc.get_freeze_count()
    with imports.lasting():
        assert import_module("other") and gc.isenabled()
    assert gc.get_freeze_count() <= frozen
