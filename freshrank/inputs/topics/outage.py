"""The error of a schema registry that cannot be reached, apart from the library that asks it."""

from freshrank.errors import FreshrankError


class RegistryUnavailableError(FreshrankError):
    """This says nothing about the record, which must be read again later."""
