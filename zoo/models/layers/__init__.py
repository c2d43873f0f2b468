"""Layers that the families share.

Every parameter names its axes: layers, vocabulary, position, embed, heads, head_width and mlp; with
experts also experts and choices; and in encoders segment, hidden and classes. Sharding, weight
decay and per-layer metrics go by them.
"""

from zoo.models.layers.common import (
    INIT_STD,
    Head,
    axes,
    axes_of,
    check_length,
    dropout,
    embedding,
    layer_norm,
    linear,
    normed_axis,
    rms_norm,
    scaled,
    served_as,
    stream,
    token_embedding,
    unstacked,
)
from zoo.models.layers.experts import Experts, GroupedDense, MixtureOfExperts
from zoo.models.layers.loops import in_blocks
from zoo.models.layers.mlp import MLP, GatedMLP, activate
from zoo.models.layers.routing import Load, Routing, route, router
from zoo.models.layers.stacks import Stacked
