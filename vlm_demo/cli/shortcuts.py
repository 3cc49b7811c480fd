"""What the libraries do as they are imported, and a command can do without.

Check each when a library's version changes: tests/cli/test_start_up.py shows what has come back.
"""

import sys
from functools import cache
from importlib import import_module
from typing import Any

from vlm_demo.core import imports

# What each imports for features that we seldom or never use.
_UNUSED = {
    "transformers": (
        *("torch._dynamo", "torch.nn.attention.flex_attention"),
        *("accelerate", "scipy", "sklearn"),
    ),
    # Without the last, shapes on the meta device come from C++, and not from Python and SymPy.
    "torch": ("torch.distributions", "torch.export", "torch._meta_registrations"),
    "torchvision": (
        *("torchvision.datasets", "torchvision.models", "torchvision.ops"),
        "torch._dynamo",
    ),
    "gradio": ("pandas", "hf_gradio", "gradio.cli", "gradio.external", "gradio.workflow"),
}
# Their circular imports count on all of torch being there.
_CIRCULAR = ("torch._dynamo", "torch.distributed.tensor")


def import_less() -> None:
    imports.defer(_UNUSED)
    for module in _CIRCULAR:
        imports.precede(module, _UNUSED["torch"])
    marks = {"allow_in_graph": _unchanged, "assume_constant_result": _unchanged}
    changes: dict[str, imports.Change] = {
        # The meta kernels would bring it in, and no `torch.Generator` can be made without it.
        "torch._prims": lambda _: import_module("torch._prims"),
        # Marks for torch.compile, which we do not use. Setting one imports the whole compiler.
        "torch._dynamo": lambda real: real or imports.LateModule("torch._dynamo", **marks),
        "torch.compiler.allow_in_graph": lambda _: _unchanged,
        "torch.compiler.disable": lambda _: _unchanged,
        # To name the line that defines each operator, it searches every module and reads the file.
        "torch._library.utils.get_source": lambda _: _line_of_caller,
        # We run in one process. The classes for several would bring in SymPy.
        "transformers.utils.import_utils.is_torch_distributed_available": lambda _: lambda: False,
        # Others, such as peft, count on transformers having imported them.
        "torch.distributed.tensor": lambda _: imports.LateModule("torch.distributed.tensor"),
        # It reads every model's source twice, and splits all into lines to find the last few.
        "transformers.utils.import_utils.create_import_structure_from_path": cache,
        "transformers.utils.import_utils.fetch__all__": lambda real: (
            lambda source: real(source[source.rfind("\n__all__") + 1 :])
        ),
        # It parses every component's source and rewrites its type stub.
        "gradio.component_meta.create_or_modify_pyi": lambda _: _unchanged,
    }
    imports.replace(changes)


def _unchanged(function: Any = None, *_: Any, **__: Any) -> Any:
    """As a decorator, with or without brackets."""
    return function or _unchanged


def _line_of_caller(stacklevel: int) -> str:
    frame = sys._getframe(stacklevel)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
