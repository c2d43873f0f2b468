"""Any Optax optimizer, on state that is stored narrow.

Start at `parameter.py`, which is one parameter's update. `step.py` runs it for a whole tree.
"""
