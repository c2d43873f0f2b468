"""Compiling a run's step for hardware that isn't there."""
