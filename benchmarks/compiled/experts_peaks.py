"""Gives the peak memory of a step of `qwen3_30b_a3b`: with QLoRA on a 4090, or whole on two H100s.

Each card has one row of 2,048 tokens. On the H100s all weights train under `collage_6byte` with
gradient release, sharded by `mesh.fsdp` or by `mesh.expert`. It needs the cuda extra, and runs
nothing. The figures are those of `plan`.
"""

import argparse
import dataclasses

from benchmarks.support import flags
from zoo import config
from zoo.runs.planning import plan
from zoo.runs.planning.topology import GIB, Topology

_WHOLE = {"policy": "collage_6byte", "gradient_release": "true", "batch_size": "2"}
# Each row's cards, its target in GiB, and its keys.
ROWS = {
    "qlora": ("rtx4090:1", 21, {"policy": "collage_qlora", "lora.rank": "16", "batch_size": "1"}),
    "fsdp": ("h100:2", 71, _WHOLE | {"mesh.fsdp": "2"}),
    "expert": ("h100:2", 71, _WHOLE | {"mesh.expert": "2"}),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_names(parser, "rows", list(ROWS))
    flags.add_keys(parser)


def main(args: argparse.Namespace) -> None:
    print(f"{'GiB':8}{'cards':12}{'state':>8}{'peak':>8}")
    for name in args.rows:
        cards, target, keys = ROWS[name]
        run = config.resolve("qwen3_30b_a3b", keys | dict(args.set))
        run = dataclasses.replace(run, model=run.model.completed(run.model.vocabulary, run.seq_len))
        found = plan.make_plan(run, Topology.parse(cards), find_microbatch=False)
        held, peak = sum(found.bytes_per_device_by_role.values()), found.peak_bytes_per_device
        if peak is None:
            raise SystemExit(f"this benchmark needs the {found.missing_extra} extra")
        verdict = "within" if peak <= target * GIB else "OVER"
        figures = f"{held / GIB:8.2f}{peak / GIB:8.2f}"
        print(f"{name:8}{cards:12}{figures}  {verdict} the target of {target}", flush=True)
