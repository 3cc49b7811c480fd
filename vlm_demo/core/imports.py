"""Ways to make other people's imports cheaper. `cli/shortcuts.py` says where they apply."""

import builtins
import gc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from types import SimpleNamespace
from typing import Any, Union

Change = Callable[[Any], Any]  # from what a module has under a name to what it gets

_freezes = False


def defer(unused: Mapping[str, Sequence[str]]) -> None:
    """Where a package imports one of its `unused` modules at the top of a file, it gets
    stand-ins that do the import at their first use. Anyone else gets the real thing."""
    real = builtins.__import__
    prefixes = {package: tuple(f"{name}." for name in names) for package, names in unused.items()}

    def hook(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        importer = globals.get("__name__") or "" if globals and globals is locals else ""
        late = prefixes.get(importer.partition(".")[0])
        # A deferred part needs its own pieces at once.
        if not late or f"{importer}.".startswith(late) or "*" in (fromlist or ()):
            return real(name, globals, locals, fromlist, level)
        module = resolve_name("." * level + name, globals.get("__package__"))
        if _waits(module, late) and (fromlist or "." not in module):  # `import a.b` binds a
            return LateModule(module, **{each: _Member(module, each) for each in fromlist or ()})
        parts = [each for each in fromlist or () if _waits(f"{module}.{each}", late)]
        if not parts or f"{module}.".startswith(late):
            return real(name, globals, locals, fromlist, level)
        real(name, globals, locals, [each for each in fromlist if each not in parts], level)
        return LateModule(module, **{each: LateModule(f"{module}.{each}") for each in parts})

    builtins.__import__ = hook


def _waits(module: str, late: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(late) and module not in sys.modules


class LateModule:
    """Imports the module when asked for anything but `members`."""

    def __init__(self, name: str, /, **members: Any) -> None:
        vars(self).update(members, __name__=name)

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self.__name__), name)


class _Member:
    """A function, class or module. It can stand in a type hint or an `isinstance` unimported."""

    def __init__(self, module: str, name: str) -> None:
        self._from = module, name

    def _real(self) -> Any:
        module, name = self._from
        return getattr(__import__(module, fromlist=[name]), name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and self._from[0] not in sys.modules:
            raise AttributeError(name)  # typing and inspect look for these
        return getattr(self._real(), name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._real()(*arguments, **options)

    def __instancecheck__(self, instance: object) -> bool:
        return self._from[0] in sys.modules and isinstance(instance, self._real())

    def __subclasscheck__(self, kind: type) -> bool:
        return self._from[0] in sys.modules and issubclass(kind, self._real())

    def __mro_entries__(self, _: object) -> tuple[type]:
        return (self._real(),)

    def __or__(self, other: Any) -> Any:
        return Union[self, other]  # noqa: UP007

    __ror__ = __or__


def replace(members: Mapping[str, Change]) -> None:
    """Changes each "module.name" as soon as its module has run, before anyone can take the name."""
    sys.meta_path.insert(0, _Replacer(members))


class _Replacer:
    def __init__(self, members: Mapping[str, Change]) -> None:
        self._members: dict[str, dict[str, Change]] = {}
        for path, change in members.items():
            module, _, name = path.rpartition(".")
            self._members.setdefault(module, {})[name] = change

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in self._members else None
        if spec:
            run = spec.loader.exec_module

            def run_and_replace(module: Any) -> None:
                run(module)
                for member, change in self._members[name].items():
                    setattr(module, member, change(vars(module).get(member)))

            spec.loader.exec_module = run_and_replace
        return spec


def precede(module: str, earlier: Sequence[str]) -> None:
    """Imports `earlier` before `module`, whenever that is."""

    def find_spec(name: str, *_: Any) -> None:
        for each in earlier if name == module else ():
            import_module(each)

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


def allow_freezing() -> None:
    """Only for a process of our own: another program's objects may not last."""
    global _freezes
    _freezes = True


@contextmanager
def lasting() -> Iterator[None]:
    """For making what stays until the end. The garbage collector would go through it again and
    again, and then hold up every stream at each load. No weights may be alive: they would stay."""
    if not (_freezes and gc.isenabled()):
        yield
        return
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:  # or it has all been done before
            gc.freeze()
        gc.enable()
