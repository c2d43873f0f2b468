"""The settings that `plan --fit` chooses from, each with an estimate of its memory and its time.

The memory is a low estimate, by arithmetic: what it rules out need not be compiled.
"""

import dataclasses
import itertools
import math

import jax.numpy as jnp

import policies
from policies.extend import check_release, host
from zoo.config import Run
from zoo.models import ModelConfig, lazy
from zoo.runs import capacity
from zoo.runs.planning import plan
from zoo.runs.trainer import RunTrainer

REMATS = ("none", "matmuls", "full")  # each keeps less than the one before

# Rough costs, as shares of a plain step's time. They only put the candidates in order.
_RECOMPUTED = {"none": 0.0, "matmuls": 0.1, "full": 0.33}
_RELEASE = 0.01  # no slower, but it clips by layer, so it is taken only where it is needed
_ACCUMULATE_TOKENS = 256  # adding a microbatch's gradient takes as long as this many tokens
_FLOPS_PER_HOST_BYTE = 16_000  # 400 TFLOP/s, against 25 GB/s to the host
_STATE = ("low_words", "first_moment", "second_moment", "other_state")


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A run with one choice of the settings. Bytes are for each device.

    Attributes:
      device_bytes: the state, the gradients and what the layers save, but no working memory.
      host_bytes: the part of the state and the saved arrays that is offloaded.
      stream_bytes: one microbatch's input to a layer. Working memory grows with it.
      slowdown: the extra time, as a share of a plain step's.
      rank: the place of its policy among those that are tried.
    """

    run: Run
    device_bytes: int
    host_bytes: int
    stream_bytes: int
    slowdown: float
    rank: int = 0

    @property
    def offload(self) -> host.Offload:
        return host.Offload.named(self.run.offload)


def ranked(trainer: RunTrainer) -> list[Candidate]:
    """Every valid choice of the settings under the trainer's policy, the fastest first."""
    run, objects = trainer.run, trainer.spec.objects(plan.shard_shapes(trainer))
    ways = [(run.batch_size // size, False) for size in plan.microbatch_sizes(trainer)]
    if _can_release(run):
        ways.append((1, True))
    one_layer = policies.memory(*objects, gradient_release=True).bytes["gradients"]
    found = []
    for parts, releases in ways:
        memory = policies.memory(*objects, microbatches=parts, gradient_release=releases)
        split = dataclasses.replace(run, microbatches=parts, gradient_release=releases)
        for remat, offload in itertools.product(REMATS, host.NAMES):
            model = dataclasses.replace(run.model, remat=remat)
            each = dataclasses.replace(split, offload=offload, model=model)
            found.append(_estimated(each, trainer, memory, one_layer))
    return sorted(found, key=lambda candidate: candidate.slowdown)


def _estimated(run: Run, trainer: RunTrainer, memory: policies.Memory, one_layer: int) -> Candidate:
    """`one_layer` counts the gradients of one layer, and of what lies outside the layers."""
    offload, roles = host.Offload.named(run.offload), memory.bytes
    tokens = run.seq_len * run.batch_size // run.microbatches // plan.batch_ways(trainer)
    stream = tokens * run.model.width * jnp.dtype(run.policy.compute_dtype).itemsize
    saved = int(run.model.layers * stream * _saved_streams(run, trainer.mesh.shape["tensor"]))
    state_on_host = offload.optimizer * sum(roles.get(role, 0) for role in _STATE)
    saved_on_host = offload.activations * saved

    # The peak comes in the backward pass, or in the update of the largest array.
    # An untied embedding's gradient comes last, and may be half of `one_layer`.
    backward = roles["gradients"] - one_layer // 2 + saved - saved_on_host
    fetched = state_on_host * _largest_part(trainer) // (memory.parameters - memory.frozen)
    update = roles["gradients"] + fetched * 3 // 2  # most of the new state lies beside the old
    device = sum(roles.values()) - roles["gradients"] - state_on_host + max(backward, update)
    device += sum(capacity.side_bytes(trainer).values())

    crossing = plan.crossing_bytes(run, state_on_host, saved_on_host)
    model = trainer.run.model
    active, weights = (
        model.layers * model.width * (4 * model.width + 2 * _hidden(model, experts))
        for experts in (model.active_experts, model.experts)
    )
    flops = 6 * active * run.seq_len * run.batch_size / trainer.mesh.size
    slowdown = _RECOMPUTED[run.model.remat] + _RELEASE * run.gradient_release
    slowdown += _ACCUMULATE_TOKENS * weights / active / tokens
    slowdown += crossing * _FLOPS_PER_HOST_BYTE / flops
    return Candidate(run, device, state_on_host + saved_on_host, stream, slowdown)


def _saved_streams(run: Run, tensor_ways: int) -> float:
    """The least that a layer saves, in multiples of its input."""
    model = run.model
    if model.remat == "full":
        kept = 1.0
    else:  # also the queries, keys and values, and the MLP's first results
        heads = model.heads + 2 * model.resolved("kv_heads")
        hidden = _hidden(model, model.active_experts)
        inner = heads * model.head_width + hidden * (1 + model.traits.gated_mlp)
        kept = 1 + inner / model.width / tensor_ways
    return kept / jnp.dtype(run.policy.compute_dtype).itemsize if run.policy.saves_in_fp8 else kept


def _hidden(model: ModelConfig, experts: int) -> int:
    """The hidden values of a layer's MLP; in a mixture, those of so many `experts`."""
    if not model.experts:
        return model.mlp_width
    return experts * model.routed_width + model.shared_expert_width


def _largest_part(trainer: RunTrainer) -> int:
    """The most parameters whose state a device fetches at once: a matrix, or a layer of a stack."""
    arrays = [x for name, x in trainer.spec.shapes.items() if name.startswith("optimizer/")]
    shards = (x.update(shape=x.sharding.shard_shape(x.shape)) for x in arrays)
    return max(math.prod(lazy.part_shape(shard)) for shard in shards)


def _can_release(run: Run) -> bool:
    try:
        check_release(run.policy)
    except policies.PolicyError:
        return False
    return True
