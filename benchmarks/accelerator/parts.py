"""What a part is made of, and how large the work is."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

import policies
from policies.tracing.target import Target
from zoo.models import ModelConfig, placement
from zoo.runtime import meshes

Figures = dict[str, Any]  # by column. A check gives "passed" too, and any row may give a "note"
Earlier = Mapping[str, Figures]  # of the part's rows so far, by label

FIRST = ("collage_plus", "collage_6byte", "mixed_bf16", "collage_int8", "collage_fp8")
PRESETS = tuple(dict.fromkeys([*FIRST, "collage_8bit", *policies.names()]))
BLOCK_PRESETS = ("collage_6byte", "collage_8bit", "collage_5byte")
GIB = 2**30


class UnsupportedError(Exception):
    """This device lacks what a row needs, which is no failure."""


class Row(NamedTuple):
    label: str
    measure: Callable[[Earlier], Figures]  # it runs in another process, so it is no closure


@dataclasses.dataclass(frozen=True)
class Sizes:
    presets: tuple[str, ...]  # the most important first
    step_presets: tuple[str, ...]
    options: tuple[str, ...]  # rows of that part; all if empty
    kernel_matrices: tuple[tuple[int, int], ...]
    attention: tuple[int, int, int, int]  # batch, length, heads, head width
    fp8_width: int
    mlp: tuple[int, int, int]  # tokens, width, hidden width
    experts: tuple[int, int, int, int]  # their count, the active ones, the width, the hidden width
    expert_tokens: tuple[int, ...]
    update_matrices: tuple[int, int, int]  # their count, rows and columns
    model: ModelConfig
    batch_size: int
    seq_len: int
    long_lengths: tuple[int, ...]
    generation: tuple[int, int]  # a prompt's tokens, and the new ones
    rounds: int  # of a timing
    is_toy: bool = False


class Part(NamedTuple):
    title: str
    rows: Callable[[Sizes], list[Row]]  # it must leave the device alone
    share: float  # of the time that the leading rows leave
    leading: int = 1  # how many of its first rows run before any part's later ones
    is_check: bool = False
    isolated: bool = False  # whether each row needs a process of its own


FULL = Sizes(
    presets=PRESETS,
    step_presets=PRESETS,
    options=(),
    kernel_matrices=((2048, 2048), (288, 384)),  # the second fills no large tile
    attention=(2, 2048, 8, 128),
    fp8_width=2048,
    mlp=(16_384, 4096, 16_384),
    experts=(128, 8, 2048, 768),  # Qwen3-30B-A3B
    expert_tokens=(2048, 16_384),
    update_matrices=(2, 8192, 8192),
    # configs/gpt_1b3.py with its head tied.
    model=ModelConfig(layers=24, width=2048, heads=16, remat="full").completed(50_304, 2048),
    batch_size=4,
    seq_len=2048,
    long_lengths=(32_768, 8192, 131_072),
    generation=(512, 256),
    rounds=5,
)
TOY = Sizes(
    presets=("collage_6byte",),
    step_presets=("collage_plus",),  # it compiles sooner
    options=("collage_qlora, rank 16",),
    kernel_matrices=((256, 128),),
    attention=(1, 128, 2, 64),
    fp8_width=32,
    mlp=(64, 32, 128),
    experts=(4, 2, 32, 16),
    expert_tokens=(16,),
    update_matrices=(1, 256, 128),
    model=ModelConfig(layers=1, width=32, heads=2, remat="full").completed(64, 16),
    batch_size=2,
    seq_len=16,
    long_lengths=(64,),
    generation=(4, 4),
    rounds=1,
    is_toy=True,
)


def device() -> Any:
    return jax.local_devices()[0]


def allocated_gib() -> float | None:
    """The most that this process has held on the device, if its allocator says."""
    peak = (device().memory_stats() or {}).get("peak_bytes_in_use")
    return peak and peak / GIB


def one_device() -> placement.Placement:
    return placement.Placement(meshes.make_mesh(meshes.MeshConfig(), 1, [device()]))


def require_update_kernel() -> None:
    if missing := Target.for_array(jax.numpy.zeros(()), None, None).missing:
        raise UnsupportedError(f"the kernel needs {missing}")


def relative_error(found: Any, expected: Any) -> float:
    """The norm of two trees' difference over that of the second, in float64."""
    a, b = (
        np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])
        for tree in (found, expected)
    )
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))
