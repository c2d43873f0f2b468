"""The 8-bit update's traffic on TPUs, by the axis that its blocks run along. Compiled, not run.

python -m benchmarks.block_layout
"""

from unittest import mock

import policies
from benchmarks import update_traffic
from policies.numerics import blocking

AXES = {"last but one": blocking.block_axis, "last": lambda shape: len(shape) - 1}


def main() -> None:
    print(f"{'blocks along':16}{'chip':12}{'moved':>8}{'floor':>8}{'temporary':>11}")
    for name, choose in AXES.items():
        with mock.patch.object(blocking, "block_axis", choose):
            for topology in update_traffic.TOPOLOGIES:
                moved, floor, extra = update_traffic.measure(policies.get("collage_8bit"), topology)
                print(f"{name:16}{topology:12}{moved:8.2f}{floor:8.2f}{extra:11.2f}", flush=True)


if __name__ == "__main__":
    main()
