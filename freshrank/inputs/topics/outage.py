"""The error of a schema registry that cannot be reached, apart from the library that asks it."""

from freshrank.errors import FreshrankError


class RegistryUnavailableError(FreshrankError):
    """The schema registry is down or refuses the login. The record must be read again later."""
