"""The error with which a request is refused."""


class HttpError(Exception):
    """A refused request, with its HTTP status."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status
