"""The kinds of JAX primitive, by name, which all of the library's transforms go by.

A primitive that is in no set is safe: it runs in the dtypes that it was traced with, and the
backward pass neither recomputes it nor rounds its operands to fp8. To support a new one, add it to
one of the basic kinds, and the properties at the end follow. Its scale rule is in `scaling.rules`.
"""


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Primitives that have bodies.

CALLS = _names("jit closed_call core_call call eval_jaxpr")
CUSTOM_DERIVATIVES = _names("custom_jvp_call custom_vjp_call")
# These run their body once, so a value may cross into it without being rounded.
INLINED = CALLS | {"shard_map"}
# Values are stored in their narrow dtype where they enter the bodies of these.
BOUNDARIES = _names("scan while cond remat2")
# How often these run their body is known while tracing.
STATICALLY_RUN = CALLS | {"scan", "remat2"}
# The bodies of these choose for themselves what their backward pass keeps.
KEEP_OWN_RESIDUALS = _names("scan cond shard_map")

# Primitives that only move or pick elements of their first operand, and so are exact in any dtype.

SHARDINGS = _names("sharding_constraint reshard")
MARKERS = SHARDINGS | _names("copy layout_constraint stop_gradient pvary")
_HINTS = _names("name set_scale rescale cast_data")
_SPLITS = _names("split unstack")
_LOCAL_MOVES = _names(
    "reshape transpose squeeze expand_dims slice dynamic_slice rev broadcast_in_dim tile"
)
ALL_GATHERS = _names("all_gather all_gather_invariant")
_COSTLY_MOVES = ALL_GATHERS | _names(
    "gather device_put ppermute all_to_all reduce_window_max reduce_window_min"
)
MOVEMENT = MARKERS | _HINTS | _SPLITS | _LOCAL_MOVES | _COSTLY_MOVES

# Arithmetic.

MATMULS = _names("dot_general conv_general_dilated ragged_dot_general grouped_matmul scaled_dot")
REDUCTIONS = _names("reduce_sum reduce_max reduce_min reduce_prod")
LOGARITHMS = _names("log log1p log2")
ORDERINGS = _names("lt le gt ge")
JOINS = _names("concatenate dynamic_update_slice")
# This rounds a weight to its served format.
SERVING = _names("round_to_served")
_CAST = _names("convert_element_type")
_LOGIC = ORDERINGS | _names("eq ne and or not")
_BASIC = _names("add sub mul div neg abs sign max min select_n integer_pow")
_ROOTS = _names("sqrt rsqrt")
_FAST_FUNCTIONS = _ROOTS | _names("iota pow exp exp2 expm1 log log1p round floor ceil")
# These are fast and well conditioned. The second set still runs in its traced dtypes, since squares
# make variances and losses.
_STABLE = _BASIC | JOINS | _names("add_any clamp stack pad tanh logistic erf erfc")
_STABLE_BUT_WIDE = _CAST | _names("reduce_precision square one_minus_square is_finite")

# Properties, which follow from the kinds above.

# These may run in a narrow dtype, since they lose no more than the rounding of their result.
ELEMENTWISE = _STABLE | {"sin", "cos"}
MOVES_AND_CASTS = MOVEMENT | _CAST
# The result of these still counts as their operand. An embedding's lookup makes a new array.
COPIES = MOVES_AND_CASTS - {"gather"}
# These have one result, so they can be put off until a frozen weight has been widened.
VIEWS = MOVES_AND_CASTS - _SPLITS
# NNX's transforms apply these to a variable that they only pass in and out again.
IDENTITIES = MARKERS | {"device_put", "optimization_barrier"}
# These fuse into whatever reads their results, so recomputing them costs little. Reductions, sines
# and random bits are too slow for that.
CHEAP = (MOVEMENT - _COSTLY_MOVES) | _STABLE | _STABLE_BUT_WIDE | _LOGIC | _FAST_FUNCTIONS
# The backward pass rounds a weight again, since keeping the result would double the weight's bytes.
RECOMPUTED = CHEAP | SERVING
# These don't magnify an operand's relative error, except where `saved.tolerance` says otherwise.
TOLERANT = (MOVEMENT | MATMULS | _STABLE | _STABLE_BUT_WIDE) | _names(
    "reduce_sum reduce_max reduce_min reduce_window_sum cumsum psum psum_invariant "
    "optimization_barrier"
)
# A quantizer needs these to work out a scale, besides the cheap ones.
SCALE_ARITHMETIC = _names(
    "reduce_max reduce_sum bitcast_convert_type shift_left shift_right_arithmetic"
)
# An optimizer's update may use these and still run on one tile inside a kernel.
TILEWISE = _BASIC | _LOGIC | _ROOTS | _CAST | {"square"}
