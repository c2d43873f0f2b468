"""A model as it is served: which policy says so, and its weights once they are rounded."""

import policies
from policies.extend import serving, unknown
from zoo.errors import UserError

NONE = "none"  # In place of a format, it stands for the unrounded weights.
CHOICES = (*serving.FORMATS, NONE)


def with_format(policy: policies.Policy, name: str) -> policies.Policy:
    """`policy` with the format `name`, or with no format at all; or as it is, if that is empty."""
    if name not in ("", *CHOICES):
        raise UserError(unknown("serving", name, CHOICES))
    if name == NONE:
        return policy.without_serving
    return policy.replace(serving=name) if name else policy
