"""comparison.png: loss, EDQ ratio, lost updates and memory."""

import collections
import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import policies
from zoo.training.metrics import Record

Runs = Sequence[Sequence[Record]]  # one policy's records, with a list for each seed

_DASHES = ("-", "--", "-.", ":")


def draw(
    curves: Mapping[str, Runs], memory: Mapping[str, policies.Memory], reference: str
) -> bytes:
    """The picture, as a PNG. Curves are means over seeds."""
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 10}):
        figure = Figure(figsize=(11, 7.5), layout="constrained")
        (loss, ratio), (lost, held) = figure.subplots(2, 2)
        panels = {
            "eval_loss": (loss, "Held-out loss, nats"),
            "edq_ratio": (ratio, "EDQ ratio (1: the whole update arrives)"),
            "lost_updates": (lost, "Lost updates"),
        }
        for key, (axes, title) in panels.items():
            for index, (name, runs) in enumerate(curves.items()):
                style = {"color": f"C{index}", "linestyle": _DASHES[index % len(_DASHES)]}
                if name == reference:
                    style = {"color": "0.75", "linewidth": 5, "zorder": 1}  # type: ignore[dict-item]
                axes.plot(*_mean_curve(runs, key), label=name, **style)
            axes.set(title=title, xlabel="step")
            axes.grid(alpha=0.25)
        # Whole ranges, so that rounding noise near 1 or 0 doesn't fill a panel.
        ratio.set_ylim(min(-0.03, ratio.get_ylim()[0]), max(1.08, ratio.get_ylim()[1]))
        lost.set_ylim(-0.03, 1.03)
        lost.yaxis.set_major_formatter(PercentFormatter(1))
        ratio.legend(loss.lines, list(curves), frameon=False, ncols=1 + len(curves) // 9)
        _draw_memory(held, memory)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


def _mean_curve(runs: Runs, key: str) -> tuple[list[int], list[float]]:
    values = collections.defaultdict(list)
    for record in (record for records in runs for record in records):
        # The untrained loss would flatten the rest of the curve.
        if record.get(key) is not None and record["step"] > 0:
            values[record["step"]].append(record[key])
    steps = sorted(values)
    return steps, [float(np.mean(values[step])) for step in steps]


def _draw_memory(axes: Axes, memory: Mapping[str, policies.Memory]) -> None:
    order = ("weights", "low_words", "gradients", "accumulator", "first_moment", "second_moment")
    roles = [r for r in (*order, "other_state") if any(r in m.bytes for m in memory.values())]
    colours = matplotlib.colormaps["cividis"](np.linspace(0.1, 0.95, len(roles)))
    left = np.zeros(len(memory))
    for role, colour in zip(roles, colours, strict=True):
        sizes = [held.by_role.get(role, 0) for held in memory.values()]
        bars = axes.barh(list(memory), sizes, left=left, label=role.replace("_", " "), color=colour)
        left += sizes
    axes.bar_label(bars, [f"{total:.3g}" for total in left], padding=3)
    axes.set(title="Bytes a parameter", xlim=(0, left.max() * 1.1))
    axes.invert_yaxis()
    axes.legend(frameon=False, ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.06))
