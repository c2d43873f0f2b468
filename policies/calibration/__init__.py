"""`calibrate`: chooses which matmuls or weights stay narrow, by measuring what each one costs.

`ladders` says which formats each may take, `probe` measures them all in one pass, `choice` picks
among them, `sites` writes the result as overrides and as a map, and `search` checks it.
"""
