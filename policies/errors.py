"""What the library raises and warns."""

import difflib
from collections.abc import Iterable


class PolicyError(ValueError):
    """A policy is impossible, or is used with something that it can't serve."""


class EscapedMatmulWarning(UserWarning):
    """A matmul sits where a policy can't reach it, and runs as it was written."""


class KernelWarning(UserWarning):
    """The Pallas kernel failed its check on this device, so the update takes the XLA path."""


def unknown(what: str, value: object, choices: Iterable[str]) -> str:
    """The message for a name that isn't one of `choices`."""
    choices = list(choices)
    close = difflib.get_close_matches(str(value), choices, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown {what} {value!r}{hint}; choose from {', '.join(choices)}"
