"""Which format each weight is served in. It goes by names, shapes and metadata, and needs no trace.

A weight's role decides its default. An `nnx.Param` may state it, as the metadata `serve_as`:

  "matrix"     takes the policy's format.
  "embedding"  is a table that is only looked up, and takes that format's `embedding`.
  "head"       is the output layer or a table that may be tied to it, and takes its `head`.
  "wide"       is rounded only if an override names it. Routers and classifiers are such.
  "never"      is a vector, a convolution or an adapter's factor.
"""

import collections
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from policies.errors import check_choice
from policies.numerics.served import FORMATS
from policies.spec import routers
from policies.spec.base import Spec
from policies.tracing import paths

# Without metadata, the first of these that is found in a name gives the role.
_ROLES = {
    "never": re.compile(
        r"(^|[/_])(bias|scale|lora_[ab])$|norm[^/]*(/(?!kernel$)[^/]+)?$|(^|/)lora/",
        re.IGNORECASE,
    ),
    "wide": re.compile(
        r"(^|/)(classifier|pooler|score|wpe)(/|$)|(pos(ition)?|segment|type)[a-z]*_?emb",
        re.IGNORECASE,
    ),
    "head": re.compile(r"(^|/)((lm_)?head|wte)(/|$)|embed[^/]*(/(kernel|weight))?$", re.IGNORECASE),
}
# A convolution's kernel also has more than two axes, unlike that of a dense layer such as `pwconv`.
_CONVOLUTION = re.compile(r"conv(?!er)[^/]*(/[^/]+)?$", re.IGNORECASE)
# These set a weight apart from its neighbours. An override names it if it relies on one of them.
_TELLTALE = re.compile("router|gat(e|ing)|head|embed|classifier|pooler|score|wpe|wte", re.I)
# A runtime joins the matrices of each group into one, if they lie in the same module.
_FUSED = (
    frozenset({"query", "key", "value", "out_gate", "q_proj", "k_proj", "v_proj"}),
    frozenset({"gate", "up", "gate_proj", "up_proj"}),
)


def formats(policy: Spec, weights: Mapping[str, Any]) -> dict[str, str]:
    """The format of each weight that `policy` rounds.

    Args:
      policy: its `serving` and its overrides decide.
      weights: anything with a shape, by name. Pass `nnx.Param`s where there are any, since their
        metadata counts. They may be abstract.

    Returns:
      The name of a format, by the name of each weight that has one.
    """
    routing, found = routers.find(weights), {}
    for name, weight in weights.items():
        role = _role(name, weight, routing)
        format = _default(policy.serving, role)
        for override in policy.overrides:
            if override.serving == "inherit" or role == "never":
                continue
            if _names(override.pattern, name, role):
                format = override.serving
            elif paths.matches(override.pattern, name):
                format = _default(override.serving, role)
        if format is not None:
            found[name] = format
    return found


def fused(names: Iterable[str]) -> list[list[str]]:
    """`names` in the groups that share NVFP4's scale for the tensor. Most are groups of one."""
    groups = collections.defaultdict(list)
    for name in names:
        parent, _, module = name.removesuffix("/kernel").rpartition("/")
        groups[next(((parent, each) for each in _FUSED if module in each), name)].append(name)
    return list(groups.values())


def _role(name: str, weight: Any, routing: Collection[str]) -> str:
    metadata = weight.get_metadata() if paths.is_variable(weight) else {}
    if len(weight.shape) < 2 or 0 in weight.shape:
        return "never"
    if role := metadata.get("serve_as"):
        check_choice("serve_as", role, ("matrix", "embedding", *_ROLES))
        return str(role)
    if len(weight.shape) > 2 and _CONVOLUTION.search(name):
        return "never"
    role = next((role for role, pattern in _ROLES.items() if pattern.search(name)), "matrix")
    is_spared = name in routing or not metadata.get("quantize", True)
    return "wide" if is_spared and role != "never" else role


def _default(format: str | None, role: str) -> str | None:
    if format is None:
        return None
    found = FORMATS.find(format)
    return {"matrix": format, "embedding": found.embedding, "head": found.head}.get(role)


def _names(pattern: str, name: str, role: str) -> bool:
    """Whether `pattern` picks out this weight, and doesn't merely cover the layer that it is in."""
    if role == "head" and pattern.strip("/") == "head":  # A tied table has no `head` in its path.
        return True
    parts = _TELLTALE.sub("?", name).split("/")
    parts[max(len(parts) - 2, 0)] = "?"
    return paths.matches(pattern, name) and not paths.matches(pattern, "/".join(parts))
