"""The error for a user's mistake."""


class InputError(ValueError):
    """Names the cause and the fix, so it is shown without a traceback."""
