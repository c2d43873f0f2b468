"""Tools for traced programs: the jaxpr interpreter, NNX calls as arrays, and paths."""

from policies.tracing.interpreter import Aval, Equation, Jaxpr
from policies.tracing.paths import Function, ModelOrParams, PyTree
