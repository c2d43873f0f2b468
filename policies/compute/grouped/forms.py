"""The three products that a grouped matmul and its derivatives are made of."""

import enum
from typing import Any

import jax

from policies.numerics import Quantized

Operand = jax.Array | Quantized


class Form(enum.Enum):
    """Names one of three tensors, and also the product that gives it from the other two."""

    ROWS = "rows"  # [m, k]
    KERNELS = "kernels"  # [groups, k, n]
    RESULTS = "results"  # [m, n]

    @property
    def operands(self) -> tuple["Form", "Form"]:
        return _OPERANDS[self]

    @property
    def contracted(self) -> tuple[int, int]:
        """The axis of each operand that is summed over. A kernel's is counted in one matrix."""
        return _CONTRACTED[self]

    @property
    def numbers(self) -> Any:
        """The dimension numbers of one group's `dot_general`."""
        left, right = self.contracted
        return ((left,), (right,)), ((), ())

    def shape(self, left: Any, right: Any, sizes: Any) -> tuple[int, ...]:
        if self is Form.KERNELS:
            return sizes.shape[0], left.shape[1], right.shape[1]
        return left.shape[0], right.shape[2 if self is Form.RESULTS else 1]


_OPERANDS = {
    Form.RESULTS: (Form.ROWS, Form.KERNELS),
    Form.ROWS: (Form.RESULTS, Form.KERNELS),
    Form.KERNELS: (Form.ROWS, Form.RESULTS),
}
_CONTRACTED = {Form.RESULTS: (1, 0), Form.ROWS: (1, 1), Form.KERNELS: (0, 0)}
