"""Declarative precision policies for Flax and Optax.

Examples:
  >>> import jax.numpy as jnp, optax, policies
  >>> from flax import nnx
  >>> policy = policies.get("collage_plus")
  >>> model, optimizer = policy.prepare(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), optax.adamw(3e-4))
  >>> loss_and_grads = policy.value_and_grad(lambda model, x: jnp.mean(model(x) ** 2))
  >>> loss, grads = loss_and_grads(model, optimizer, jnp.ones((2, 4)))
  >>> optimizer.update(model, grads)
  >>> policies.memory(model, optimizer).bytes_per_parameter
  12.0
"""

import os

from jax.extend import source_info_util

from policies import mcf, scaling, storage
from policies.calibration.search import calibrate
from policies.compute import recipes
from policies.compute.fused import fused
from policies.compute.grouped import grouped_matmul
from policies.compute.scopes import in_float32, wide_forward
from policies.compute.serving.weights import ServedWeight
from policies.diagnostics.descent import Descent, descent
from policies.diagnostics.fp8_rates import Fp8Rates, fp8_rates
from policies.diagnostics.memory import Memory, memory
from policies.diagnostics.report import Matmul, Report, report
from policies.diagnostics.saved import Saved
from policies.errors import (
    EmulationWarning,
    EscapedMatmulWarning,
    KernelWarning,
    OffloadWarning,
    PolicyError,
    WideStateWarning,
)
from policies.numerics import FrozenArray, Quantizer
from policies.optimizers.collage import collage_adamw
from policies.optimizers.dithering import dither
from policies.optimizers.gradients import gradient_tree, map_gradients
from policies.optimizers.hyperparams import set_hyperparams
from policies.optimizers.kernels import Update
from policies.optimizers.nnx_optimizer import Optimizer
from policies.optimizers.sharding import state_shardings
from policies.optimizers.state import PolicyState
from policies.optimizers.weights import full_precision, optax_state, set_weights
from policies.policy import Policy
from policies.presets import get, names
from policies.spec import Formats, Fp8, Override
from policies.training.train_state import TrainState

__all__ = [
    "Descent",
    "EmulationWarning",
    "EscapedMatmulWarning",
    "Formats",
    "Fp8",
    "Fp8Rates",
    "FrozenArray",
    "KernelWarning",
    "Matmul",
    "Memory",
    "OffloadWarning",
    "Optimizer",
    "Override",
    "Policy",
    "PolicyError",
    "PolicyState",
    "Quantizer",
    "Report",
    "Saved",
    "ServedWeight",
    "TrainState",
    "Update",
    "WideStateWarning",
    "calibrate",
    "collage_adamw",
    "descent",
    "dither",
    "fp8_rates",
    "full_precision",
    "fused",
    "get",
    "gradient_tree",
    "grouped_matmul",
    "in_float32",
    "map_gradients",
    "mcf",
    "memory",
    "names",
    "optax_state",
    "recipes",
    "report",
    "scaling",
    "set_hyperparams",
    "set_weights",
    "state_shardings",
    "storage",
    "wide_forward",
]

# This makes errors and reports name the user's line, and not one of ours.
source_info_util.register_exclusion(os.path.dirname(__file__) + os.sep)
