"""Holds back a cut run's HTTP requests that would publish.

Clients built on `http.client` or httpx are told that the request has succeeded, so that the script goes on. Any other
client still passes through a socket, where its request is refused.
"""

import io
import json
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urljoin

from lit_stallwatch._run.contain import stand_ins
from lit_stallwatch._run.contain.publishing import described, publishes

_Function = Callable[..., Any]
_SENDERS = ("socket:socket.send", "socket:socket.sendall", "ssl:SSLSocket.send", "ssl:SSLObject.write")
_REQUEST = re.compile(rb"(POST|PUT|PATCH|DELETE) (\S+) HTTP/1\.[01]\r\n(?:.*?^host: *(\S+))?", re.I | re.S | re.M)


class Network:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note

    def start(self) -> None:
        stand_ins.replace("http.client:HTTPConnection.putrequest", self._put_request)
        for module in ("httpx", "httpx2"):
            stand_ins.replace(f"{module}:HTTPTransport.handle_request", partial(self._handle_request, module))
        for name in _SENDERS:
            stand_ins.replace(name, partial(self._send, "https" if name.startswith("ssl") else "http"))
        stand_ins.replace("socket:socket.sendmsg", self._send_several)

    def _holds_back(self, method: str, url: str) -> bool:
        if is_held_back := publishes(method, url):
            self._note(described(method, url))
        return is_held_back

    def _put_request(self, put: _Function, connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        scheme, host = "https" if connection.default_port == 443 else "http", connection.host
        port = "" if connection.port == connection.default_port else f":{connection.port}"
        whole = url if re.match("https?://", url) else f"{scheme}://{connection._tunnel_host or host + port}{url}"
        if self._holds_back(method, whole):
            if connection.sock:
                connection.sock.close()
            connection.sock = _Nowhere(_answer(whole))
        put(connection, method, url, *args, **kwargs)

    def _handle_request(self, module: str, handle: _Function, transport: Any, request: Any) -> Any:
        if self._holds_back(request.method, str(request.url)):
            return sys.modules[module].Response(200, content=_answer(str(request.url)))
        return handle(transport, request)

    def _send(self, scheme: str, send: _Function, socket: Any, data: Any, *args: Any) -> Any:
        self._check(scheme, data)
        return send(socket, data, *args)

    def _send_several(self, send: _Function, socket: Any, buffers: Any, *args: Any) -> Any:
        if buffers := list(buffers):
            self._check("http", buffers[0])
        return send(socket, buffers, *args)

    def _check(self, scheme: str, data: Any) -> None:
        if request := _REQUEST.match(data):
            method, target, host = (bytes(each or b"").decode("latin-1") for each in request.groups())
            if self._holds_back(method, urljoin(f"{scheme}://{host}", target)):
                raise ConnectionRefusedError("StallWatch lets a run that it cuts short publish nothing")


def _answer(url: str) -> bytes:
    """The Hub's client reads the address of a repository that it has made."""
    return json.dumps({"url": urljoin(url, "/stallwatch/held-back")}).encode()


class _Nowhere:
    """Stands in for the socket of one request."""

    def __init__(self, body: bytes) -> None:
        self._response = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)

    def makefile(self, *_: Any, **__: Any) -> io.BytesIO:
        return io.BytesIO(self._response)

    def sendall(self, *_: Any) -> None:
        pass

    close = settimeout = shutdown = sendall
