"""The HTTP API and the approval inbox, as an ASGI app. It needs the `web` extra."""

from bide.core.errors import ConfigurationError
from bide.web.access import Access

try:
    from bide.web.app import create_app
except ImportError as error:
    raise ConfigurationError("bide.web needs FastAPI. Install bide with its extra, bide[web].") from error

__all__ = ["Access", "create_app"]
