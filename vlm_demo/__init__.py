"""Try a vision-language model on your own images, PDFs and videos."""

from importlib import import_module
from typing import TYPE_CHECKING

from vlm_demo.core.errors import InputError, ModelError, VlmDemoError

if TYPE_CHECKING:
    from vlm_demo.library.chat import Answer, Chat
    from vlm_demo.library.documents import close, extract, search, transcribe

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "Chat",
    "InputError",
    "ModelError",
    "VlmDemoError",
    "close",
    "extract",
    "search",
    "transcribe",
]


def __getattr__(name: str) -> object:
    # Imported on first use, so that PDF workers and `--help` start quickly.
    if name in __all__:
        module = "chat" if name in ("Answer", "Chat") else "documents"
        return getattr(import_module(f"vlm_demo.library.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
