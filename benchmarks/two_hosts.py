"""Two real processes against one device: the first gradients, and 20 steps' losses.

python -m benchmarks.two_hosts [AXIS ...]

An AXIS is the one of the mesh that spans the processes; data and fsdp by default.
"""

import pathlib
import sys
import tempfile

import jax
import numpy as np

from benchmarks import processes
from policies.optimizers.gradients import gradient_tree
from zoo import config
from zoo.checkpoints import workdir
from zoo.models import placement
from zoo.runtime import hosts, terminal
from zoo.training import feeding, loop, metrics

POLICIES = ("fp32", "collage_plus", "collage_8bit", "collage_fp8")
RUN = {
    "steps": "20",
    "batch_size": "8",
    "seq_len": "32",
    "eval_batches": "1",
    "sample_tokens": "0",
    "model.width": "64",
    "model.heads": "8",
    "optimizer.learning_rate": "6e-4",
    "optimizer.warmup_steps": "0",
}


def train(policy: str, mesh: dict[str, str], source: str, folder: str) -> tuple[np.ndarray, ...]:
    """The first gradients, end to end, and the losses that the run logs."""
    run = config.resolve("gpt_collage", {**RUN, **mesh, "policy": policy, "data.source": source})
    trainer, dataset = loop.set_up(run)

    @jax.jit
    def gradients(state, batch):
        differentiate = run.policy.value_and_grad(trainer.run.task.loss)
        return jax.tree.leaves(gradient_tree(differentiate(*trainer.objects(state), batch)[1]))

    state, batch = trainer.start(0), next(feeding.train_batches(dataset, run, trainer.mesh, 0))
    with placement.current(placement.Placement(trainer.mesh)):
        first = gradients(state, batch)
    first = np.concatenate([leaf.ravel() for leaf in hosts.whole(first)])
    loop.train_with(trainer, dataset, folder, terminal.console(quiet=True))
    return first, np.array([r["loss"] for r in metrics.read(workdir.absolute(folder))[1:]])


def train_all(mesh: dict[str, str], source: str, folder: str) -> list[tuple[np.ndarray, ...]]:
    return [train(policy, mesh, source, f"{folder}/{policy}") for policy in POLICIES]


def main(axes: list[str]) -> None:
    source = str(pathlib.Path(np.__file__).parent / "ma" / "core.py")
    with tempfile.TemporaryDirectory() as root:
        alone = processes.on_hosts(1, train_all, {}, source, f"{root}/alone")
        for axis in axes:
            mesh = {"mesh.data": "1", f"mesh.{axis}": "2"}
            paired = processes.on_hosts(2, train_all, mesh, source, f"{root}/{axis}")
            for policy, (grads, curve), (theirs, other) in zip(
                POLICIES, alone, paired, strict=True
            ):
                print(
                    f"{axis}=2 {policy}: gradients differ by "
                    f"{np.linalg.norm(theirs - grads) / np.linalg.norm(grads):.1e} of their norm, "
                    f"{len(other)} losses by at most {np.abs(other - curve).max():.1e} "
                    f"({curve[0]:.3f} to {curve[-1]:.3f})",
                    flush=True,
                )


if __name__ == "__main__":
    main(sys.argv[1:] or ["data", "fsdp"])
