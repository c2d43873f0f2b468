"""Compiles a run's step for TPUs or H100s that aren't there, and says whether it fits.

It reads no data and contacts nothing.
"""

import dataclasses
import json
from collections.abc import Sequence

from zoo.checkpoints import workdir
from zoo.commands import flag, options
from zoo.config import Run
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.planning import topology
from zoo.planning.plan import Plan, make_plan
from zoo.runtime import terminal
from zoo.training import init_from

FLAGS = [
    *options.CONFIG,
    flag.string("topology", None, "Such as v5e:16x16, v5p:2x2x1 or h100:8."),
    flag.integer("slices", 1, "How many such TPU slices."),
    flag.strings(
        "policies",
        None,
        "Presets, or names from the config's variants; the config's policy by default.",
    ),
    flag.boolean(
        "find_microbatch",
        True,
        "Find the largest microbatch that fits, which may take a few more compilations.",
    ),
    *options.KERNEL,
    flag.boolean("json", False, "One object a line, for each policy."),
]


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    topology.go_offline()
    base = options.read_config(values, overrides)
    if not values.topology:
        raise UserError("--topology is missing; give one such as v5e:16x16, v5p:2x2x1 or h100:8")
    hardware = topology.Topology.parse(values.topology, values.slices)
    runs = {name: base.variant(name) for name in values.policies or []}
    plans, search = [], {"find_microbatch": values.find_microbatch, "kernel": values.update_kernel}
    for name, each in (runs or {base.policy.name: base}).items():
        plan = make_plan(_completed(each), hardware, **search)
        plans.append(dataclasses.replace(plan, policy=name))
        if values.json:
            print(json.dumps(dataclasses.asdict(plans[-1])), flush=True)
    if not values.json:
        _show(plans)


def _completed(run: Run) -> Run:
    """`run` with the model's sizes filled in, as training would from its data and `init_from`."""
    if run.init_from and not workdir.absolute(run.init_from).exists():
        raise run.error(
            "init_from",
            "isn't a folder here, and plan downloads nothing; "
            "give a folder, or --config.init_from= with the model's shape",
        )
    run = init_from.with_model(run)
    if not run.model.vocabulary and run.data.tokenizer != tokenizers.BYTES:
        raise run.model.error("vocabulary", "must be set, since plan loads no tokenizer")
    if run.data.label_field and not run.model.labels:
        raise run.model.error("labels", "must be set, since plan reads no data")
    vocabulary = run.model.vocabulary or tokenizers.load(tokenizers.BYTES).vocabulary
    return dataclasses.replace(run, model=run.model.completed(vocabulary, run.seq_len))


def _show(plans: Sequence[Plan]) -> None:
    def size(count: int | None) -> str:
        return "-" if count is None else terminal.size(count)

    first, out = plans[0], terminal.console()
    held = [plan.bytes_per_device_by_role for plan in plans]
    rows = {
        "parameters in all": [f"{plan.parameters:,}" for plan in plans],
        "mesh: " + " x ".join(first.mesh): [" x ".join(map(str, p.mesh.values())) for p in plans],
        "microbatch": [str(plan.microbatch) for plan in plans],
    }
    for role in {role: None for roles in held for role in roles}:
        rows[role.replace("_", " ")] = [size(roles.get(role)) for roles in held]
    rows["state and gradients"] = [size(sum(roles.values())) for roles in held]
    if not first.missing_extra:
        rows["the compiler's peak"] = [size(plan.peak_bytes_per_device) for plan in plans]
        rows["fits"] = ["yes" if plan.fits else "no" for plan in plans]
    if first.largest_microbatch is not None:
        rows["largest microbatch"] = [str(plan.largest_microbatch or "none") for plan in plans]

    slices = f"{first.slices} slices of " if first.slices > 1 else ""
    capacity = size(first.capacity_bytes_per_device)
    terminal.say(out, f"Memory on each device of {slices}{first.topology}; a run has {capacity}")
    header = ("", *(plan.policy for plan in plans))
    out.print(terminal.table(header, ((name, *cells) for name, cells in rows.items())))
    if first.missing_extra:
        terminal.say(
            out,
            "This is arithmetic only, without activations. For the compiler's peak: "
            f"pip install '.[{first.missing_extra}]' in the project's folder",
        )
