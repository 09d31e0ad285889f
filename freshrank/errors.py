"""The error that the command line prints without a traceback."""


class FreshrankError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""
