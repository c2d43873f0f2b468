"""Tunes Granite's mixture of experts for 20 steps, and gives the export to `transformers`.

It needs PyTorch and `transformers`, and downloads the model. It first compares the published
model's log-probabilities. The run is `finetune_qlora` with fewer and shorter rows, which suit a
CPU. The data is that of finetune_135m. It takes a quarter of an hour, and 6 GB of temporary files.
"""

import argparse
import concurrent.futures
import contextlib
import io
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

import zoo
from benchmarks.support import flags
from zoo import commands, config
from zoo.checkpoints import workdir
from zoo.errors import UserError
from zoo.runs import metrics, setup

MODEL, CONFIG = "ibm-granite/granite-3.1-1b-a400m-instruct", "finetune_qlora"
SETTINGS = {"steps": "20", "epochs": "0", "batch_size": "1", "seq_len": "256", "eval_batches": "5"}
SETTINGS["model.remat"] = "none"  # It changes no result, and saves a third of the time.
TEXT = "A router sends each token to 8 of 32 experts, so most of the weights lie idle. Déjà vu!"
# The run computes in bfloat16, and `transformers` in float32.
MOST_LOSS_GAP, MOST_LOG_PROBABILITY_GAP = 0.01, 1e-3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file of conversations")
    parser.add_argument("--model", default=MODEL, help="by default %(default)s")
    flags.add_keys(parser)


def main(args: argparse.Namespace) -> int:
    text = zoo.pretrained.tokenizer(args.model).encode(TEXT)
    (theirs,) = _apart(_their_log_probabilities, args.model, [text])
    error = np.abs(_apart(_our_log_probabilities, args.model, text) - theirs).max()
    print(f"Log-probabilities of {len(text)} tokens differ by at most {error:.1e}", flush=True)

    keys = SETTINGS | {"init_from": args.model, "data.source": args.source} | dict(args.set)
    with tempfile.TemporaryDirectory() as folder:
        given = [f"--config.{key}={value}" for key, value in keys.items()]
        said = _apart(_command, "train", f"--config={CONFIG}", f"--workdir={folder}/run", *given)
        said += _apart(_command, "export", f"--model={folder}/run", f"--output={folder}/export")
        print(said, flush=True)
        records = metrics.read(workdir.absolute(f"{folder}/run"))
        in_transformers = _apart(_their_loss, f"{folder}/export", keys)
    first, *_, last = (record["eval_loss"] for record in records if "eval_loss" in record)
    # A run that quantizes its frozen weights says what its export comes to without that.
    stated = re.search(r"loss: (\S+) for step \d+ as it is exported, and (\S+) for", said)
    after, before = map(float, stated.groups()) if stated else (last, first)
    print("| Held-out loss | Before | After |\n| --- | --- | --- |")
    print(f"| In the run's log | {first:.4f} | {last:.4f} |")
    print(f"| As the run says that it is exported | {before:.4f} | {after:.4f} |")
    print(f"| Of the export, in `transformers` | | {in_transformers:.4f} |")
    agrees = error < MOST_LOG_PROBABILITY_GAP and abs(in_transformers - after) < MOST_LOSS_GAP
    return 0 if agrees and after < before and last < first else 1


def _apart(fn: Callable[..., Any], *args: Any) -> Any:
    """Calls `fn` in a new process, so that only one copy of the model is in memory at a time."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def _command(*argv: str) -> str:
    """Runs one of `python -m zoo`, and gives what it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as said:
        if commands.main(list(argv)):
            raise UserError(f"{argv[0]} failed, after it said:\n{said.getvalue()}")
    return said.getvalue()


def _our_log_probabilities(name: str, text: np.ndarray) -> np.ndarray:
    logits = nnx.jit(lambda model: model(text[None])[0])(zoo.from_pretrained(name))
    return np.asarray(jax.nn.log_softmax(logits))


def _their_log_probabilities(name: str, texts: list[np.ndarray]) -> list[np.ndarray]:
    import torch  # noqa: PLC0415
    import transformers  # noqa: PLC0415

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        logits = (model(torch.tensor(text).long()[None]).logits[0] for text in texts)
        return [each.log_softmax(-1).numpy() for each in logits]


def _their_loss(name: str, keys: dict[str, str]) -> float:
    """The loss on the run's held-out rows, with each of their conversations read alone."""
    run, dataset = setup.read_data(config.resolve(CONFIG, keys))
    chats = []
    for batch in dataset.eval_batches(run.batch_size, run.eval_batches):
        for row, segments in enumerate(batch["segments"]):
            for number in np.unique(segments[segments > 0]):
                chats.append({key: array[row, segments == number] for key, array in batch.items()})
    found = _their_log_probabilities(name, [chat["inputs"] for chat in chats])
    total = sum(
        -each[np.arange(len(each)), chat["targets"]] @ chat["weights"]
        for each, chat in zip(found, chats, strict=True)
    )
    return float(total / sum(chat["weights"].sum() for chat in chats))
