"""Errors that a user can mend."""


class UserError(ValueError):
    """Its message names the cause and the remedy. Commands print it as one line."""
