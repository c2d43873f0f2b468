"""Flax NNX models, and a trainer that runs them under any precision policy."""
