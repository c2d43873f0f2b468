"""The model families. A file here is registered automatically, through its list `FAMILIES`."""
