"""Measurements of what a policy does: descent quality, memory, matmul dtypes and fp8 rates."""
