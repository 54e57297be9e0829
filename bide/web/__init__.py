"""The HTTP API and the approval inbox, as an ASGI app. It needs the `web` extra."""

from bide.web.access import Access
from bide.web.app import create_app

__all__ = ["Access", "create_app"]
