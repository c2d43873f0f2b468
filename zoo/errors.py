"""The error for a mistake that the user can fix."""


class UserError(ValueError):
    """A mistake in the input. The message names the cause and the remedy, in one line."""

    @property
    def cause(self) -> str:
        """The message without its remedy, which follows a semicolon."""
        return str(self).partition(";")[0]
