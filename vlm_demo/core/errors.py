"""Errors whose message is written for the user: one line, with the cause."""


class VlmDemoError(Exception):
    """Base of every failure that vlm-demo can explain."""


class InputError(VlmDemoError):
    """A file, question or setting cannot be used."""


class PasswordError(InputError):
    """A PDF is locked and the password is missing or wrong."""


class TooLongError(InputError):
    """A prompt's text leaves no room in the model's context."""


class CutPromptError(TooLongError):
    """A server read only the end of the prompt, so whatever it wrote is no answer."""


class ModelError(VlmDemoError):
    """A model could not be downloaded, loaded or run."""


class UnusableModelError(ModelError, InputError):
    """The name or folder is not a checkpoint that vlm-demo supports; retrying will not help."""


class BusyError(VlmDemoError):
    """The model's queue, or this owner's share of it, is full."""


def first_line(error: BaseException) -> str:
    """Shorten a library's exception to something that fits inside a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0].strip().rstrip(".")[:300] if lines else type(error).__name__
