"""Passes a request on to a worker: for a user, to the one that knows their dislikes."""

from aiohttp import ClientError, ClientSession, ClientTimeout, TCPConnector, web
from yarl import URL

from freshrank.runtime.http_error import HttpError
from freshrank.web.replies import reply_with

MAX_FORWARDED = 256
TIMEOUT_S = 3.0
_HEADER = "Freshrank-Forwarded"


class Forwarder:
    """An HTTP client for the deployment's other workers."""

    def __init__(self, deployment: str) -> None:
        self._deployment = deployment
        self._session = ClientSession(
            connector=TCPConnector(limit=0), timeout=ClientTimeout(TIMEOUT_S, connect=1)
        )
        self._in_flight = 0

    async def close(self) -> None:
        await self._session.close()

    def check_sender(self, request: web.Request) -> None:
        """A dead worker's port may since have gone to a process with other users."""
        if request.headers.get(_HEADER, self._deployment) != self._deployment:
            raise HttpError(503, "the address of the worker leads to another deployment")

    async def forward(self, request: web.Request, owner: str) -> web.Response:
        if _HEADER in request.headers:  # one hop at most, so that stale reports make no loop
            raise HttpError(503, "a partition is moving between workers")
        if self._in_flight >= MAX_FORWARDED:
            raise HttpError(503, f"{MAX_FORWARDED} requests are already with other workers")
        headers = {_HEADER: self._deployment}
        if "Authorization" in request.headers:
            headers["Authorization"] = request.headers["Authorization"]
        url, body = URL(owner + request.rel_url.raw_path_qs, encoded=True), await request.read()
        self._in_flight += 1
        try:
            async with self._session.request(
                "POST" if body else "GET", url, data=body, headers=headers, allow_redirects=False
            ) as response:
                status, content = response.status, await response.read()
                is_json = response.content_type == "application/json"
        except (ClientError, TimeoutError) as error:
            raise HttpError(
                503,
                f"the worker does not answer at {owner} ({type(error).__name__}). If it "
                "has stopped, another will take over; if it runs, check its http_advertise",
            ) from error
        finally:
            self._in_flight -= 1
        if not is_json or status not in (200, 400, 503):
            raise HttpError(
                503,
                f"the worker at {owner} answered {status}; check its log, its "
                "http_advertise, and that all processes have the same http_token",
            )
        return reply_with(content, status)
