"""Compiles a run's step for TPUs or GPUs that aren't there, and says whether it fits.

It reads no data, and of a model on the Hugging Face Hub only its config.
"""

import dataclasses
import functools
import json
import re
import shlex
import sys
from collections.abc import Sequence

from zoo.commands import flag, options, usage
from zoo.config import Run
from zoo.data import lengths, tokenizers
from zoo.errors import UserError
from zoo.pretrained import huggingface
from zoo.runs import inherited, serving
from zoo.runs.planning import fit, ladder, topology
from zoo.runs.planning.plan import Plan, make_plan
from zoo.runtime import meshes, terminal

_EXAMPLES = "rtx4090:1, h100:8, v5e:16x16 or v5p:2x2x1"

FLAGS = [
    *options.CONFIG,
    flag.string("topology", None, f"Such as {_EXAMPLES}."),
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
    flag.boolean(
        "fit",
        False,
        "Choose the least lossy, then the fastest, settings that fit, and print their flags.",
    ),
    flag.string("memory", None, "Each device's memory, such as 24GiB; the chip's by default."),
    flag.string(
        "host_memory", None, "The most that --fit may offload for each device; 0 for none."
    ),
    *options.KERNEL,
    flag.boolean("json", False, "One object a line, for each policy."),
]
_UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    if not values.topology:
        raise UserError(f"--topology is missing; give one such as {_EXAMPLES}")
    hardware = topology.Topology.parse(values.topology, values.slices)
    hardware = dataclasses.replace(hardware, memory=_size(values, "memory"))
    if hardware.memory == 0:
        raise UserError(f"--memory={values.memory} must be more than 0")
    if not hardware.missing_extra:
        hardware.devices()  # This loads the compiler, which must come before JAX starts.
    base = options.read_config(values, overrides)
    if values.fit:
        _fit(base, hardware, values, overrides)
        return
    if values.host_memory is not None:
        raise UserError("--host_memory limits what --fit chooses; add --fit")
    runs = {name: base.variant(name) for name in values.policies or []}
    plans, search = [], {"find_microbatch": values.find_microbatch, "kernel": values.update_kernel}
    title = base.policy.name if values.json else ladder.label(base.policy)
    for name, each in (runs or {title: base}).items():
        plan = make_plan(_completed(each).for_devices(hardware.device_count), hardware, **search)
        plans.append(dataclasses.replace(plan, policy=name))
        if values.json:
            print(json.dumps(dataclasses.asdict(plans[-1])), flush=True)
    if not values.json:
        _show(plans, hardware)


def _fit(
    base: Run, hardware: topology.Topology, values: flag.Values, overrides: flag.Overrides
) -> None:
    say = functools.partial(print, file=sys.stderr, flush=True)
    # The search sets these, so they must not make a variant invalid.
    plain = dataclasses.replace(base, gradient_release=False, microbatches=1)
    if values.policies:
        runs = [plain.variant(name) for name in values.policies]
    else:
        runs = [plain]
        for policy in ladder.narrower(base):
            log_fp8 = plain.log_fp8 and bool(policy.recipes)
            runs.append(dataclasses.replace(plain, policy=policy, log_fp8=log_fp8))
    completed = [_completed(each) for each in runs]
    host_limit = _size(values, "host_memory")
    best = fit.fit(completed, hardware, host_limit, values.update_kernel, say)

    # Any other key that the chosen variant changes is a flag too.
    chosen, before = best.candidate.run.by_key(), base.by_key()
    variant = runs[best.candidate.rank].by_key()
    changed = {key: value for key, value in variant.items() if value != before[key]}
    keys = {**overrides, **changed, **{key: chosen[key] for key in fit.KEYS}}
    flags = [f"--config.{key}={usage.as_typed(value)}" for key, value in keys.items()]
    if values.update_kernel != "auto":
        flags.append(f"--update_kernel={values.update_kernel}")
    if values.json:
        print(json.dumps({**dataclasses.asdict(best.plan), "flags": flags}))
        return
    label = ladder.label(best.candidate.run.policy)
    _show([dataclasses.replace(best.plan, policy=label)], hardware)
    command = shlex.join(["python", "-m", "zoo", "train", f"--config={values.config}", *flags])
    terminal.say(terminal.console(), f"Train with:\n{command}")


def _size(values: flag.Values, name: str) -> int | None:
    """The bytes that a flag such as `--memory=24GiB` stands for; None if it isn't set."""
    text = values[name].value
    if text is None or text == "0":
        return None if text is None else 0
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([a-z]+)", text.lower())
    if not match or match[2] not in _UNITS:
        raise UserError(f"--{name}={text} must be a size with its unit, such as 24GiB or 80GB")
    return round(float(match[1]) * _UNITS[match[2]])


def _completed(run: Run) -> Run:
    """`run` with the model's sizes filled in, as training would from its data and `init_from`."""
    if run.init_from and huggingface.is_published(run.init_from):
        run = inherited.with_shape(run, huggingface.Published(run.init_from).declared)
    else:
        run = inherited.with_model(run)
    run = dataclasses.replace(run, seq_len=run.seq_len or lengths.usual(run.model))
    if not run.model.vocabulary and run.data.tokenizer != tokenizers.BYTES:
        raise run.model.error("vocabulary", "must be set, since plan loads no tokenizer")
    if run.data.label_field and not run.model.labels:
        raise run.model.error("labels", "must be set, since plan reads no data")
    vocabulary = run.model.vocabulary or tokenizers.load(tokenizers.BYTES).vocabulary
    run = dataclasses.replace(run, model=run.model.completed(vocabulary, run.seq_len))
    serving.check(run)
    return run


def _show(plans: Sequence[Plan], hardware: topology.Topology) -> None:
    def size(count: int | None) -> str:
        return "-" if count is None else terminal.size(count)

    first, out = plans[0], terminal.console()
    held = [plan.bytes_per_device_by_role for plan in plans]
    rows = {"parameters in all": [f"{plan.parameters:,}" for plan in plans]}
    if first.active_parameters < first.parameters:
        rows["active for a token"] = [f"{plan.active_parameters:,}" for plan in plans]
    axes = meshes.shown(first.mesh)
    rows["mesh: " + " x ".join(axes)] = [" x ".join(str(p.mesh[a]) for a in axes) for p in plans]
    rows["microbatch"] = [str(plan.microbatch) for plan in plans]
    for role in {role: None for roles in held for role in roles}:
        rows[role.replace("_", " ")] = [size(roles.get(role)) for roles in held]
    rows["state and gradients"] = [size(sum(roles.values())) for roles in held]
    if not first.missing_extra:
        rows["the compiler's peak"] = [size(plan.peak_bytes_per_device) for plan in plans]
        rows["fits"] = ["yes" if plan.fits else "no" for plan in plans]
    if any(plan.host_bytes_per_device for plan in plans):
        rows["offloaded to the host"] = [size(plan.host_bytes_per_device) for plan in plans]
        rows["to and from it in a step"] = [size(plan.transfer_bytes_per_step) for plan in plans]
    if first.largest_microbatch is not None:
        rows["largest microbatch"] = [str(plan.largest_microbatch or "none") for plan in plans]

    slices = f"{first.slices} slices of " if first.slices > 1 else ""
    capacity = size(first.capacity_bytes_per_device)
    terminal.say(out, f"Memory on each device of {slices}{first.topology}; a run has {capacity}")
    header = ("", *(plan.policy for plan in plans))
    out.print(terminal.table(header, ((name, *cells) for name, cells in rows.items())))
    for note in {plan.note: None for plan in plans if plan.note}:
        terminal.say(out, note)
    if first.missing_extra:
        terminal.say(
            out,
            "This is arithmetic only, without activations. For the compiler's peak: "
            f"{hardware.how_to_install}",
        )
