"""Moves a policy's bfloat16 matmuls to float16, on GPUs that have tensor cores only for that."""

import dataclasses
from typing import NamedTuple

import policies

# These cards, such as the V100 and the T4, widen a bfloat16 matmul to float32 in silence.
_VOLTA_AND_TURING = 7
# The published weights of these families give activations or gradients too large for float16.
_OVERFLOWING = ("gemma3", "gemma4", "gpt_oss")

LACKS_BFLOAT16 = "This GPU has no bfloat16 matmuls"


class Choice(NamedTuple):
    policy: policies.Policy
    note: str = ""  # what to tell the user


def choose(policy: policies.Policy, capability: tuple[int, int] | None, family: str = "") -> Choice:
    """The policy for a model of `family`, on a device of that compute `capability`."""
    changed = version_of(policy)
    if capability is None or capability[0] != _VOLTA_AND_TURING or changed == policy:
        return Choice(policy)
    if family in _OVERFLOWING:
        note = f"{LACKS_BFLOAT16}, and {family} overflows float16, so they run in float32"
        return Choice(policy, note)
    note = (
        f"{LACKS_BFLOAT16}, so they run in float16, with scaled gradients. "
        "If the loss isn't finite, turn auto_float16 off"
    )
    return Choice(changed, note)


def version_of(policy: policies.Policy) -> policies.Policy:
    """`policy` with float16 wherever it computes in bfloat16. What it stores is unchanged."""
    if "bfloat16" not in (policy.compute_dtype, *(each.compute_dtype for each in policy.overrides)):
        return policy

    def narrowed(dtype: str | None) -> str | None:
        return "float16" if dtype == "bfloat16" else dtype

    return policy.replace(
        compute_dtype=narrowed(policy.compute_dtype),
        scaling=policy.scaling if policy.propagates else "loss",
        overrides=[
            dataclasses.replace(override, compute_dtype=narrowed(override.compute_dtype))
            for override in policy.overrides
        ],
    )
