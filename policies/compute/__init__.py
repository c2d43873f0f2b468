"""Compute dtypes: how a traced function is run under a policy."""
