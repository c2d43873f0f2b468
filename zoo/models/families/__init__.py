"""The model types, a file each."""
