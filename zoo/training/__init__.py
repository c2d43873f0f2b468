"""Training: the compiled step, the loop around it, resuming, and metrics."""
