"""Describes all that a program may rely on. At a release, keep the result beside this file:

python tests/released/interface.py > tests/released/VERSION.json
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re

import jax
import jax.numpy as jnp
import optax

import policies
from zoo import config
from zoo.commands import COMMANDS, main

# A module's public names are its `__all__`, and these.
MODULES = {
    "policies": "",
    "policies.errors": "PolicyError EscapedMatmulWarning",
    "policies.mcf": "Pair split merge two_sum fast_two_sum two_prod grow scale multiply",
    "policies.presets": "get names",
    "policies.scaling": "",
    "policies.storage": "",
    "zoo": "",
    "zoo.allocator": "keep_freed_memory",
    "zoo.commands": "main",
    "zoo.config": "defaults load resolve",
    "zoo.data": "",
    "zoo.errors": "UserError",
    "zoo.models": "Decoder",
    "zoo.models.sampling": "generate",
    "zoo.pretrained": "from_pretrained tokenizer",
}


def signature(fn):
    """Each parameter, with its place if it can be positional, and its default if it is plain."""
    found = {}
    for place, p in enumerate(inspect.signature(fn).parameters.values()):
        is_plain = isinstance(p.default, str | int | float | tuple | None)
        default = repr(p.default) if is_plain else "required" if p.default is p.empty else "..."
        where = place if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) else p.kind.name
        found[p.name] = f"{where}, {default}"
    return found


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith(("policies", "zoo"))


def describe(thing):
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        return signature(thing)
    if not inspect.isclass(thing):
        return {}
    members = {
        name: describe(getattr(thing, name, None))
        for base in filter(is_ours, thing.__mro__)
        for name in vars(base)
        if not name.startswith("_") or name in ("__init__", "__call__")
    }
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    return members | {field.name: {} for field in fields}


def names():
    found = {}
    for path, more in MODULES.items():
        module = importlib.import_module(path)
        for name in [*getattr(module, "__all__", ()), *more.split()]:
            found[f"{path}.{name}"] = describe(getattr(module, name))
    return found


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        main([command, "--help"])
    parts = re.split(r"^ +--(?:\[no\])?(\w+):", text.getvalue(), flags=re.MULTILINE)[1:]
    defaults = (re.findall(r"\(default: (.*)\)", part) for part in parts[1::2])
    return dict(zip(parts[::2], defaults, strict=True))


def state(policy):
    """What a program saves with its own Orbax calls, where no migration runs."""
    params = {"w": jnp.ones((2, 64, 8))}
    kept = jax.eval_shape(lambda: (policy.cast(params), policy.wrap(optax.adamw(1)).init(params)))
    leaves = jax.tree.leaves_with_path(kept)
    return "; ".join(f"{jax.tree_util.keystr(p)} {x.dtype}{list(x.shape)}" for p, x in leaves)


def interface():
    presets = {name: policies.get(name) for name in policies.names()}
    whole = {
        "names": names(),
        "flags": {command: flags(command) for command in COMMANDS},
        "keys": config.defaults().to_dict(),
        "configs": {name: {} for name in config.bundled()},
        "formats": {name: {} for name in policies.storage.names()},
        "presets": {name: policy.to_dict() for name, policy in presets.items()},
        "states": {name: state(policy) for name, policy in presets.items()},
    }
    return json.loads(json.dumps(whole))


if __name__ == "__main__":
    print(json.dumps(interface(), indent=1, sort_keys=True))
