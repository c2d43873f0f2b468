"""What the backward pass keeps: few and narrow arrays, from which it recomputes the rest."""

from policies.compute.saved.derivative import evaluate

__all__ = ["evaluate"]
