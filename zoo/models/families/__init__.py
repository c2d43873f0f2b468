"""The model types. Each file here is found by itself, and has a list `FAMILIES`."""
