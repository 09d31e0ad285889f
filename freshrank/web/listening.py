"""The socket, and the addresses under which people and other processes find it."""

import errno
import ipaddress
import logging
import socket
from contextlib import suppress

from freshrank.config import Settings
from freshrank.errors import FreshrankError

_log = logging.getLogger(__name__)


def listen(settings: Settings) -> socket.socket:
    """The default port gives way, so that several processes on one machine need no flags."""
    host, port = settings.http_host, settings.http_port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        try:
            return socket.create_server((host, port), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or "http_port" in settings.model_fields_set:
                raise
            _log.info("Port %d is taken; using a free one.", port)
            return socket.create_server((host, 0), family=family)
    except OSError as error:
        raise FreshrankError(
            f"cannot serve HTTP on {host} port {port}: {error.strerror}. Choose another "
            "http_host or http_port; port 0 takes a free one."
        ) from error


def url_of(listener: socket.socket) -> str:
    """For a socket on every interface, this is the address that the machine's name stands for."""
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
        with suppress(OSError):
            host = socket.getaddrinfo(host, port, listener.family)[0][4][0]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
