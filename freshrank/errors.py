"""The errors that a user can fix, which the command line prints without a traceback."""


class FreshrankError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


class InvalidEventError(FreshrankError, ValueError):
    """An event or a request that breaks the message format. It has had no effect."""


class RuleError(FreshrankError, ValueError):
    """A rule for a list that cannot be used, or a surface that does not exist."""
