"""Say what an MCP server's failure means: whether a call may have had an effect, and whether waiting can help."""

import logging

import httpx2
import mcp_types as types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from bide.agents.mcp_address import Address
from bide.agents.tools import OutcomeUnknown
from bide.core.data import clip
from bide.core.errors import BideError, ConfigurationError, ToolError, UnavailableError

logger = logging.getLogger("bide")

# The protocol's errors for a request that was not acted on.
_NOT_ACCEPTED = {
    types.INVALID_PARAMS,
    types.METHOD_NOT_FOUND,
    types.HEADER_MISMATCH,
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    types.UNSUPPORTED_PROTOCOL_VERSION,
    types.URL_ELICITATION_REQUIRED,
}
_NOT_AUTHORIZED = {401, 403, 407}
TURNED_AWAY = {*_NOT_AUTHORIZED, 405, 413, 429}


class TurnedAway(httpx2.RequestError):
    """The SDK reports every HTTP status as one and the same error, but passes a network error on as the cause."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status


def never_arrived(error: Exception) -> bool:
    """Whether the call can be sent on a new connection with no risk of running twice."""
    cause = error.__cause__
    # A failure to connect may also come from the SDK's try to rejoin a call that was sent, which is a GET.
    unsent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout) and cause.request.method == "POST"
    return unsent or isinstance(error, SessionNotFoundError)


def of_call(address: Address, error: Exception) -> ToolError | OutcomeUnknown:
    if isinstance(error.__cause__, TurnedAway) or (isinstance(error, MCPError) and error.code in _NOT_ACCEPTED):
        return ToolError(f"{address} refused the call: {_reason(address, error)}")
    if isinstance(error, ConnectionClosedError):
        return OutcomeUnknown(f"the connection to {address} was lost")
    return OutcomeUnknown(f"{address} failed midway ({_reason(address, error)})")


def of_listing(address: Address, error: Exception, *, passing: bool) -> BideError:
    """What waiting cannot mend is a ConfigurationError, which fails a new run at once. `passing` says that it may."""
    status = error.__cause__.status if isinstance(error.__cause__, TurnedAway) else None
    dropped, late = isinstance(error, ConnectionClosedError), isinstance(error, TimeoutError)
    if address.command and isinstance(error, OSError) and not late:
        return ConfigurationError(
            f"{address} cannot be started: {error.strerror}. Check that the worker has the program and its cwd=, "
            "and that the program's arguments are in args=."
        )
    if status in _NOT_AUTHORIZED:
        return ConfigurationError(f"{address} answered HTTP {status}. Check the credentials in its headers=.")
    if address.command:
        reason = "it exited" if dropped else _reason(address, error)
        remedy = "Check its args= and env=. What it printed is on the worker's stderr."
    else:
        reason, remedy = _reason(address, error), "Check that it is up, and that url= is its streamable HTTP endpoint."
        is_down = dropped or (isinstance(error, MCPError) and error.code == types.INTERNAL_ERROR)
        passing |= status == 429 if status else is_down
    return (UnavailableError if passing or late else ConfigurationError)(f"{address} gave no tools: {reason}. {remedy}")


def _reason(address: Address, error: Exception) -> str:
    cause = error.__cause__
    if isinstance(cause, httpx2.RequestError):
        return str(cause) if isinstance(cause, TurnedAway) else type(cause).__name__
    if isinstance(error, MCPError):
        return clip(address.hide_in_error(error.message), 2_000)
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    logger.error("%s failed: %s", address, address.hide_in_error(str(error)))
    return f"{type(error).__name__}, of which the worker's log has the details"
