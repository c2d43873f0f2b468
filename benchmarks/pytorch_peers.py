"""The same work in eager PyTorch. Optional: `pip install torch transformers torch-optimi`."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from zoo.config import Run


def make_update(weights: list[np.ndarray]) -> tuple[Callable, Any]:
    """optimi's AdamW on bfloat16 with Kahan summation, which holds the bytes of `collage_light`."""
    params = [torch.nn.Parameter(torch.tensor(weight).bfloat16()) for weight in weights]
    for param in params:
        param.grad = param.detach().clone()
    optimizer = importlib.import_module("optimi").AdamW(params, lr=1e-3, kahan_sum=True)
    return lambda _: optimizer.step(), None


def make_step(run: Run, device: str = "cpu") -> tuple[Callable, Any]:
    """`transformers`' GPT-2 in float32, with clipped, fused AdamW.

    Gives `step(state, batch) -> (state, loss)`, and the first state, changed in place.
    """
    transformers = importlib.import_module("transformers")
    shape, settings = run.model, run.optimizer
    config = transformers.GPT2Config(
        vocab_size=shape.vocabulary,
        n_positions=shape.max_length,
        n_embd=shape.width,
        n_inner=shape.mlp_width,
        n_layer=shape.layers,
        n_head=shape.heads,
        resid_pdrop=shape.dropout,
        embd_pdrop=shape.dropout,
        attn_pdrop=shape.attention_dropout,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = transformers.GPT2LMHeadModel(config).to(device).train()
    optimizer = torch.optim.AdamW(
        model.parameters(),
        lr=settings.learning_rate,
        betas=(settings.b1, settings.b2),
        weight_decay=settings.weight_decay,
        fused=True,
    )

    def step(state: Any, batch: dict) -> tuple[Any, float]:
        model, optimizer = state
        inputs, targets = (
            torch.tensor(batch[k], device=device).long() for k in ("inputs", "targets")
        )
        loss = torch.nn.functional.cross_entropy(
            model(inputs).logits.flatten(0, 1), targets.ravel()
        )
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm or float("inf"))
        optimizer.step()
        return state, loss.item()  # which waits for the device

    return step, (model, optimizer)
