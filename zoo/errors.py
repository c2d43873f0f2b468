"""The error for a mistake that the user can fix."""


class UserError(ValueError):
    """A mistake in the input. The message names the cause and the remedy, in one line."""
