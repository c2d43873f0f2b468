"""The `model.*` keys that only some families take, and their checks."""

from typing import Any

from zoo.models.family import FAMILIES

_YARN = ("yarn_beta_fast", "yarn_beta_slow", "yarn_truncate", "yarn_attention_factor")
# Each value of `rotary_scaling`, with the keys that it reads.
_SCALED_BY = {
    "none": (),
    "linear": ("rotary_factor",),
    "proportional": ("rotary_factor",),
    "llama3": ("rotary_factor", "rotary_original_length", "rotary_low_turns", "rotary_high_turns"),
    "yarn": ("rotary_factor", "rotary_original_length", *_YARN),
}
SCALING = ("rotary_scaling", *_SCALED_BY["llama3"], *_YARN)
WINDOWS = ("window", "layer_pattern")
MULTIPLIERS = (
    "attention_multiplier",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_scaling",
)
_ROUTING = ("experts", "active_experts", "expert_width", "renormalize_experts")
# A family that lists `balance_loss` has that loss by default. Any model with experts takes the key,
# since a run may set it before `init_from` has given the family.
EXPERTS = (*_ROUTING, "balance_loss")
_ROUTED = (*_ROUTING, "shared_expert_width", "mlp_pattern")
LINEAR = ("linear_heads", "linear_key_heads", "linear_key_dim", "linear_value_dim", "linear_taps")
UNLIKE_LAYERS = (
    "global_head_dim",
    "global_kv_heads",
    "keys_as_values",
    "kv_shared_layers",
    "double_wide_mlp",
    "per_layer_width",
)
ROTARY = ("rotary_fraction", "local_rotary_base", *SCALING)
# A family lists those that it takes in `Family.options`.
ALL = (
    "head_dim",
    "query_scalar",
    "parallel_residual",
    "pooling",
    "logit_softcap",
    *UNLIKE_LAYERS,
    *ROTARY,
    *WINDOWS,
    *MULTIPLIERS,
    *_ROUTED,
    *LINEAR,
)


def changed(config: Any) -> list[str]:
    """The optional keys that aren't at their defaults."""
    return [key for key in ALL if getattr(config, key) != getattr(type(config), key)]


def check(config: Any) -> None:
    """Raises a `UserError` for an invalid key, or one that would have no effect."""
    for key in changed(config):
        if key not in config.traits.options:
            takers = [name for name, family in FAMILIES.items() if key in family.options]
            raise config.error(key, f"needs model.family={' or '.join(takers)}")
        if key in MULTIPLIERS and not getattr(config, key) > 0:
            raise config.error(key, "must be positive")
        if key in ROTARY and config.positions != "rotary":
            raise config.error(key, "needs model.positions=rotary")
    config.require_at_least(0, "head_dim", "query_scalar", "window")
    if config.pooling:
        config.require_one_of("pooling", ["cls", "mean"])
    if "linear_heads" in config.traits.options:
        _check_linear(config)
    elif set(config.layer_pattern) - set("LG"):
        raise config.error("layer_pattern", "must be made of L for local and G for global layers")
    if "L" in config.layer_pattern and not config.window:
        raise config.error("layer_pattern", "has local layers, which need model.window")
    if config.positions == "rotary":
        _check_rotary(config)
    _check_experts(config)
    _check_unlike_layers(config)


def _check_unlike_layers(config: Any) -> None:
    config.require_at_least(0, "global_head_dim", "global_kv_heads", "kv_shared_layers")
    config.require_at_least(0, "per_layer_width", "logit_softcap")
    if config.global_head_dim % 2:
        raise config.error("global_head_dim", "must be even for rotary positions")
    if config.global_kv_heads and config.heads % config.global_kv_heads:
        raise config.error("global_kv_heads", f"must divide model.heads={config.heads}")
    if config.double_wide_mlp and not config.kv_shared_layers:
        raise config.error("double_wide_mlp", "needs model.kv_shared_layers")
    if shared := config.kv_shared_layers:
        kinds = config.local_layers
        if not set(kinds[-shared:]) <= set(kinds[:-shared]):
            problem = "must leave an earlier layer of each kind, local or global, to share from"
            raise config.error("kv_shared_layers", problem)


def _check_experts(config: Any) -> None:
    config.require_at_least(0, "experts", "expert_width", "shared_expert_width")
    if not config.experts:
        if idle := [key for key in changed(config) if key in _ROUTED]:
            raise config.error(idle[0], "needs model.experts")
    elif not 1 <= config.active_experts <= config.experts:
        raise config.error("active_experts", f"must be from 1 to model.experts={config.experts}")
    if not config.mlp_pattern or set(config.mlp_pattern) - set("DE"):
        raise config.error("mlp_pattern", "must be made of D for dense layers and E for experts")
    if config.balance_loss != -1:
        config.require_at_least(0, "balance_loss")


def linear_shapes(config: Any) -> list[tuple[int, int]]:
    """How many heads linear attention's queries, keys and values have, and how wide each is."""
    heads = config.linear_heads or config.heads
    keys = config.linear_key_heads or heads, config.linear_key_dim or config.head_width
    return [keys, keys, (heads, config.linear_value_dim or config.head_width)]


def _check_linear(config: Any) -> None:
    if set(config.layer_pattern) - set("RG"):
        problem = "must be made of R for recurrent and G for global layers"
        raise config.error("layer_pattern", problem)
    config.require_at_least(0, *LINEAR)
    config.require_at_least(1, "linear_taps")
    (key_heads, _), _, (heads, _) = linear_shapes(config)
    if heads % key_heads:
        raise config.error("linear_key_heads", f"must divide the {heads} of model.linear_heads")


def _check_rotary(config: Any) -> None:
    config.require_one_of("rotary_scaling", _SCALED_BY)
    config.require_at_least(1, "rotary_factor", "rotary_original_length")
    if config.local_rotary_base:
        config.require_at_least(1, "local_rotary_base")
    if not 0 < config.rotary_low_turns < config.rotary_high_turns:
        raise config.error("rotary_low_turns", "must lie between 0 and model.rotary_high_turns")
    if not 0 < config.yarn_beta_slow <= config.yarn_beta_fast:
        raise config.error("yarn_beta_slow", "must lie between 0 and model.yarn_beta_fast")
    config.require_at_least(0, "yarn_attention_factor")
    if config.rotary_scaling == "yarn" and config.rotary_base == 1:
        raise config.error("rotary_base", "must be more than 1 for YaRN")
    for key in changed(config):
        if key in SCALING[1:] and key not in _SCALED_BY[config.rotary_scaling]:
            raise config.error(key, f"isn't used by model.rotary_scaling={config.rotary_scaling}")

    is_even = config.rotary_width > 0 and config.rotary_width % 2 == 0
    if config.rotary_fraction != 1 and not (is_even and 0 < config.rotary_fraction < 1):
        problem = f"must take an even number of a head's {config.head_width} features"
        raise config.error("rotary_fraction", problem)
    if not is_even and config.head_dim:
        raise config.error("head_dim", "must be even for rotary positions")
    if not is_even:
        raise config.error(
            "width", f"must be a multiple of {2 * config.heads} for rotary positions"
        )
