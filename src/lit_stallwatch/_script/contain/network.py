"""Holds back a cut run's HTTP requests that would publish.

Clients built on `http.client` or httpx are told that the request has succeeded, so that the script goes on. Any other
client still passes through a socket, where its request is refused.
"""

import json
import re
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urljoin, urlsplit

from lit_stallwatch._script.contain.publishing import described, publishes
from lit_stallwatch._torch.patches import Original, patch

_SENDERS = ("socket:socket.send", "socket:socket.sendall", "ssl:SSLSocket.send", "ssl:SSLObject.write")
_REQUEST = re.compile(rb"(POST|PUT|PATCH|DELETE) (\S+) HTTP/1\.[01]\r\n(?:.*?^host: *(\S+))?", re.I | re.S | re.M)


class Network:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note

    def start(self) -> None:
        patch("http.client:HTTPConnection.putrequest", self._put_request)
        for module in ("httpx", "httpx2"):
            patch(f"{module}:HTTPTransport.handle_request", partial(self._handle_request, module))
        for name in _SENDERS:
            patch(name, partial(self._send, "https" if name.startswith("ssl") else "http"))
        patch("socket:socket.sendmsg", self._send_several)

    def _holds_back(self, method: str, url: str) -> bool:
        if is_held_back := publishes(method, url):
            self._note(described(method, url))
        return is_held_back

    def _put_request(self, put: Original, connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        scheme, host = "https" if connection.default_port == 443 else "http", connection.host
        port = "" if connection.port == connection.default_port else f":{connection.port}"
        whole = url if re.match("https?://", url) else f"{scheme}://{connection._tunnel_host or host + port}{url}"
        if self._holds_back(method, whole):
            if connection.sock:
                connection.sock.close()
            connection.sock = _AnsweredSocket(_success_body(method, whole))
        put(connection, method, url, *args, **kwargs)

    def _handle_request(self, module: str, handle: Original, transport: Any, request: Any) -> Any:
        if self._holds_back(request.method, str(request.url)):
            return sys.modules[module].Response(200, content=_success_body(request.method, str(request.url)))
        return handle(transport, request)

    def _send(self, scheme: str, send: Original, connection: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        self._check(scheme, data)
        return send(connection, data, *args, **kwargs)

    def _send_several(self, send: Original, connection: Any, buffers: Any, *args: Any) -> Any:
        if buffers := list(buffers):
            self._check("http", buffers[0])
        return send(connection, buffers, *args)

    def _check(self, scheme: str, data: Any) -> None:
        if request := _REQUEST.match(data):
            method, target, host = (bytes(each or b"").decode("latin-1") for each in request.groups())
            if self._holds_back(method, urljoin(f"{scheme}://{host}", target)):
                raise ConnectionRefusedError("StallWatch lets a run that it cuts short publish nothing")


def _success_body(method: str, url: str) -> bytes:
    """An object store's client reads the id of an upload in parts, and the Hub's the address of a new repository."""
    if method.upper() != "POST":
        return b""
    if urlsplit(url).query.startswith("upload"):
        return b"<Result><UploadId>held-back</UploadId></Result>"
    return json.dumps({"url": urljoin(url, "/stallwatch/held-back")}).encode()


class _AnsweredSocket(socket.socket):
    """Stands in for the socket of one request. It has the response waiting, and drops all that is sent."""

    def __init__(self, body: bytes) -> None:
        near, far = socket.socketpair()
        with far:
            far.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nETag: 0\r\nContent-Length: %d\r\n\r\n" % len(body))
            far.sendall(body)
        super().__init__(fileno=near.detach())

    def sendall(self, *_: Any) -> None:
        pass
