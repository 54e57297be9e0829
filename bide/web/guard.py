"""Keep other sites out: refuse their requests, and tell browsers to run and frame nothing but the inbox's own."""

from collections.abc import Collection

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-opener-policy": "same-origin",
    "cache-control": "no-store",
}


class Guard:
    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        self._app, self._origins = app, {each.strip().rstrip("/").lower() for each in origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        app = self._app
        if scope["type"] == "http" and not self._allows(scope["method"], Headers(scope=scope)):
            detail = "Requests from other sites are refused. The app's owner can name this one in origins=."
            app = JSONResponse({"error": "ForbiddenError", "detail": detail}, 403)
        await app(scope, receive, send_with_headers)

    def _allows(self, method: str, headers: Headers) -> bool:
        site, origin = headers.get("sec-fetch-site"), headers.get("origin")
        follows_a_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
        if follows_a_link or origin in self._origins:
            return True
        if site:
            return site in ("same-origin", "none")
        # Over plain HTTP a browser sends only Origin. A request with neither header is not from a page.
        return origin is None or origin.partition("://")[2] == headers.get("host")
