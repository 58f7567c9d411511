"""ASGI middleware that validates Host, Origin, route and Content-Length. MONAI Label validates none of them."""

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

MAX_UPLOAD_BYTES = 2**30
_MAX_JSON_BYTES = 2**16  # a JSON body is read into memory
# Any port is allowed, because the local port of an SSH tunnel may differ from the server's.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
# The routes that Slicer calls, with the maximum body size of each.
_MAX_BODY_BYTES = {
    "GET /(info/|train/|datastore/|datastore/image|datastore/label|session/[^/]+)": 0,
    "DELETE /(train/|session/[^/]+)": 0,
    "POST /(activelearning/[^/]+|train/[^/]*)": _MAX_JSON_BYTES,
    "POST /infer/[^/]+": MAX_UPLOAD_BYTES,
    "PUT /(datastore/|datastore/image|datastore/label|session/)": MAX_UPLOAD_BYTES,
}


def get_rejection(method: str, path: str, headers: dict[str, str]) -> tuple[int, str] | None:
    """Return the HTTP status and the reason if a request must be rejected, or else None."""
    host = headers.get("host", "").lower()
    # With DNS rebinding, a web page's name resolves to 127.0.0.1, but the Host header still has that name.
    if not _LOOPBACK_HOST.fullmatch(host):
        return 403, "This server answers only as 127.0.0.1 or localhost. From another computer, use an SSH tunnel."
    # Browsers send no Origin for an image or a link, but they do send Sec-Fetch-Site.
    is_cross_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if is_cross_site or headers.get("origin", f"http://{host}") != f"http://{host}":
        return 403, "Requests from web pages are refused."
    limits = [limit for route, limit in _MAX_BODY_BYTES.items() if re.fullmatch(route, f"{method} {path}")]
    if not limits:
        return 404, "This server offers only the calls that 3D Slicer makes."
    if "transfer-encoding" in headers:
        return 411, "A request must have a Content-Length header."
    if int(headers.get("content-length", 0)) > limits[0]:
        return 413, f"The body of this request may have at most {limits[0]:,} bytes."
    return None


class RequestGuard:
    """Rejects a request before its body is read.

    Args:
        application: the ASGI application that handles accepted requests.
        clean_up: called whenever the last open request ends. MONAI Label does not delete a failed request's uploads.
    """

    def __init__(self, application: Callable[..., Awaitable[None]], *, clean_up: Callable[[], None]) -> None:
        self._application = application
        self._clean_up = clean_up
        self._open_request_count = 0

    async def clean_up_if_idle(self) -> None:
        if not self._open_request_count:
            self._clean_up()

    async def __call__(self, scope: dict[str, Any], receive: Callable, send: Callable) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        if rejection := get_rejection(scope["method"], scope["path"], headers):
            await _send_error(send, *rejection)
            return
        self._open_request_count += 1
        try:
            await self._application(scope, receive, send)
        finally:
            self._open_request_count -= 1
            await self.clean_up_if_idle()


async def _send_error(send: Callable, status: int, reason: str) -> None:
    body = json.dumps({"detail": reason}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
