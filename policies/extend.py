"""Building blocks for a trainer or a model library on top of `policies`.

All that this module imports is public, though most programs need none of it.
It is experimental, and may change between releases.
"""

from policies.calibration.search import MOST_BATCHES, Calibration, calibration, field_of
from policies.compute import serving
from policies.compute.higher_order import forward_only, reverse_only
from policies.compute.modules import binding_of
from policies.compute.scopes import over_tiles, to_compute_dtype
from policies.diagnostics.figures import Figures, measured_release, step_figures
from policies.errors import unknown
from policies.numerics import Quantized, is_frozen, widen
from policies.numerics.frozen_array import PUBLISHED, is_published
from policies.numerics.noise import drop_bits, random_bits
from policies.optimizers import host
from policies.optimizers.dithering import dither_part
from policies.optimizers.kernels import NAMES as KERNELS
from policies.optimizers.sharding import fitted
from policies.registry import Registry
from policies.spec import routers
from policies.spec.base import without
from policies.tracing import depths, paths, stacks
from policies.tracing.enclosing import needs_more_than_a_gradient
from policies.training.on_cpu import arranged_for_cpu
from policies.training.release import check_policy as check_release
