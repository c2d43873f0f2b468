"""RoBERTa: BERT without next sentences, whose positions skip padding."""

import jax
import jax.numpy as jnp

from zoo.models.families.bert import BERT


class RoBERTa(BERT):
    def _position_rows(self, tokens: jax.Array) -> jax.Array:
        real = tokens != self.config.padding_id
        return jnp.cumsum(real, axis=1) * real + self.config.padding_id
