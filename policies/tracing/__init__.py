"""Tools for traced programs: the jaxpr interpreter, NNX calls as arrays, and paths."""
