"""Arithmetic on arrays: rounding, powers of two, random bits, pairs and quantizers."""
