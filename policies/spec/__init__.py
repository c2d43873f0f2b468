"""A policy's fields as plain data, with their checks."""
