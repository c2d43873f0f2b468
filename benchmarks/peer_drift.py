"""The quality benchmark's fine-tune under PyTorch's narrow optimizers and under ours.

python -m benchmarks.peer_drift TEXT [--workdir=DIR] [--b2=0.999]

All start from the same bfloat16 weights, pretrained on TEXT, and see the same batches. Each drifts
from its own framework's float32 AdamW. The same command again goes on from the finished runs.
It needs `pip install torch transformers torchao torch-optimi`.
"""

import argparse
import functools
import itertools
import json
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import optimi
import torch
import transformers
from safetensors.torch import load_file, save_file
from torchao.optim import AdamW4bit, AdamW8bit

from zoo import commands, config
from zoo.config import Run, optimizers
from zoo.training import loop

OURS = "fp32,bf16,collage_plus,collage_light,collage_8bit,collage_6byte,collage_5byte"
REFERENCE = "torch float32"
_STOCHASTIC = {"bf16_stochastic_round": True}
PEERS: dict[str, tuple[Callable[..., Any], torch.dtype]] = {
    REFERENCE: (torch.optim.AdamW, torch.float32),
    "optimi Kahan": (functools.partial(optimi.AdamW, kahan_sum=True), torch.bfloat16),
    # The control. It quantizes only tensors that its blocks divide.
    "torchao unquantized": (functools.partial(AdamW8bit, block_size=2**30), torch.float32),
    "torchao 8-bit, float32 weights": (AdamW8bit, torch.float32),
    "torchao 4-bit, float32 weights": (AdamW4bit, torch.float32),
    "torchao 8-bit, bfloat16 weights": (
        functools.partial(AdamW8bit, **_STOCHASTIC),
        torch.bfloat16,
    ),
    "torchao 4-bit, bfloat16 weights": (
        functools.partial(AdamW4bit, **_STOCHASTIC),
        torch.bfloat16,
    ),
}


def fine_tune(peer: str, run: Run, batches: Iterator[Any]) -> dict[str, torch.Tensor]:
    """Gives the last `weights` as one vector, and the `bytes` that a parameter took."""
    (make, dtype), settings = PEERS[peer], run.optimizer
    torch.manual_seed(run.seed)
    model = transformers.GPT2LMHeadModel.from_pretrained(run.init_from, dtype=dtype).eval()
    params = list(model.parameters())
    groups = [
        {"params": [p for p in params if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in params if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = make(groups, settings.learning_rate, (settings.b1, settings.b2), eps=settings.eps)
    rates = optimizers.schedule(settings, run.steps)(torch.arange(run.steps).numpy()).tolist()
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: rates[min(step, run.steps - 1)] / settings.learning_rate
    )
    for batch in itertools.islice(batches, run.steps):
        inputs, targets = (torch.tensor(batch[key]).long() for key in ("inputs", "targets"))
        logits = model(inputs).logits.float()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.ravel()).backward()
        torch.nn.utils.clip_grad_norm_(params, settings.clip_norm)
        optimizer.step()
        scheduler.step()
    held = sum(size(x) for p in params for x in (p, p.grad, *optimizer.state[p].values()))
    whole = [p.detach().float() + optimizer.state[p].get("kahan_comp", 0) for p in params]
    weights = torch.nn.utils.parameters_to_vector(whole)
    return {"weights": weights, "bytes": torch.tensor(held / len(weights))}


def size(tensor: torch.Tensor) -> int:
    """Its bytes. Of torchao's, the codes and scales count, and not the table that all share."""
    parts = (tensor.codes, tensor.scale) if hasattr(tensor, "codes") else (tensor,)
    return sum(part.nbytes for part in parts if part.ndim)


def zoo(*arguments: str) -> None:
    if status := commands.main(arguments):
        raise SystemExit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text")
    parser.add_argument("--workdir", type=pathlib.Path, default="runs/peer_drift")
    parser.add_argument("--b2", default="0.999", help="each value needs its own workdir")
    given = parser.parse_args()
    folder = given.workdir.expanduser().resolve()
    if not (base := folder / "base").exists():
        flags = ["--config.policy=mixed_bf16", "--config.optimizer.learning_rate=3e-3"]
        flags += [f"--config.data.source={given.text}", f"--workdir={folder}/pretraining"]
        zoo("train", "--config=quality_pretrain", *flags)
        zoo("export", f"--model={folder}/pretraining", f"--output={base}", "--dtype=bfloat16")

    keys = {"init_from": str(base), "init_dither": "false", "optimizer.b2": given.b2}
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    flags += [f"--policies={OURS}", f"--workdir={folder}/ours"]
    zoo("compare", "--config=quality_finetune", *flags)
    summary = json.loads((folder / "ours/summary.json").read_text())
    rows = [(row["policy"], row["bytes_per_parameter"], row["drift"]) for row in summary]

    trainer, dataset = loop.set_up(config.resolve("quality_finetune", keys))
    run, found = trainer.run, {}
    torch.compiler.set_stance("force_eager")  # torchao would need a C++ compiler
    torch.set_num_threads(1)  # on so small a model, more only wait for each other
    for peer in PEERS:
        if not (path := folder / f"{peer}.safetensors").exists():
            batches = dataset.train_batches(run.batch_size, run.seed, 0)
            save_file(fine_tune(peer, run, batches), path)
        found[peer] = load_file(path)
    first = transformers.GPT2LMHeadModel.from_pretrained(base, dtype=torch.float32).parameters()
    start, end = torch.nn.utils.parameters_to_vector(first).detach(), found[REFERENCE]["weights"]
    for peer, result in found.items():
        rows.append((peer, result["bytes"], result["weights"].dist(end) / start.dist(end)))
    for name, held, drift in rows:
        print(f"{name:34}{held:6.2f} bytes, drift {drift:.3f}")


if __name__ == "__main__":
    main()
