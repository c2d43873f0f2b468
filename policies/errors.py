"""The library's errors and warnings."""

import difflib
from collections.abc import Collection, Iterable


class PolicyError(ValueError):
    """A policy is invalid, or is used with a model, optimizer or argument it doesn't support."""


class EmulationWarning(UserWarning):
    """This chip has no matmuls in a recipe's format, so wider ones run on the rounded values."""


class EscapedMatmulWarning(UserWarning):
    """A matmul is inside a primitive that a policy can't rewrite, so it runs as it was written."""


class KernelWarning(UserWarning):
    """A Pallas kernel failed its check on this device, so XLA's own operations do its work."""


class OffloadWarning(UserWarning):
    """Offload was asked for, and can't save any device memory here."""


class WideStateWarning(UserWarning):
    """An optimizer has large state that the policy doesn't narrow, and keeps it in float32."""


def unknown(what: str, value: object, choices: Iterable[str]) -> str:
    """The message for a name that isn't one of `choices`."""
    choices = list(choices)
    close = difflib.get_close_matches(str(value), choices, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown {what} {value!r}{hint}; choose from {', '.join(choices)}"


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Raises a `PolicyError` unless `value` is one of the names in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise PolicyError(unknown(what, value, choices))
