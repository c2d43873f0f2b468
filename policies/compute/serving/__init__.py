"""`Policy.serving`: the forward pass sees the weights that a served file will hold.

`plan` finds what to round, with `layouts`, `adapters` and `frozen`. `rules` and `views` place each
rounding in the program, as one `primitive`. The names here are what an exporter needs to write the
same weights. To add a format, pass a `ServedFormat` to `FORMATS.register`.
"""

from policies.compute.serving.adapters import Adapter
from policies.compute.serving.frozen import codes_of, kept
from policies.numerics.adapted import plus_low_rank, plus_rows
from policies.numerics.quantized import Quantized
from policies.numerics.served import FORMATS, ServedFormat, quantize
from policies.spec.served import formats, fused

__all__ = [
    "FORMATS",
    "Adapter",
    "Quantized",
    "ServedFormat",
    "codes_of",
    "formats",
    "fused",
    "kept",
    "plus_low_rank",
    "plus_rows",
    "quantize",
]
