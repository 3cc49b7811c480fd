"""Tells a fault of the schema or pattern from any other fault of a request."""

from vlm_demo.core.errors import InputError


class ConstraintError(InputError):
    """The JSON schema or the regex cannot be enforced."""
