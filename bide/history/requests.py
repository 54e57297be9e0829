"""Make requests of Temporal, and give their failures as bide's errors."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from temporalio.api.errordetails.v1 import NamespaceNotFoundFailure
from temporalio.exceptions import TemporalError
from temporalio.service import RPCError, RPCStatusCode

from bide.core.data import clip
from bide.core.errors import BideError, RunNotFoundError, UnavailableError

T = TypeVar("T")

logger = logging.getLogger("bide")

_PASSING = {
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.INTERNAL,
    RPCStatusCode.ABORTED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
}


def is_passing(error: RPCError) -> bool:
    """Whether the same request may succeed later."""
    # A server that is starting may not know its namespaces yet.
    return error.status in _PASSING or any(
        each.Is(NamespaceNotFoundFailure.DESCRIPTOR) for each in error.grpc_status.details
    )


def is_gone(error: RPCError) -> bool:
    """Whether Temporal does not have the thing that was asked for."""
    return error.status == RPCStatusCode.NOT_FOUND and not is_passing(error)


async def ask(request: Callable[[], Awaitable[T]], run_id: str | None = None, *, patient: bool = False) -> T:
    """Make a request of Temporal, with bide's errors. A patient one rides out a restart of the server."""
    warned = False
    while True:
        try:
            return await request()
        except RPCError as error:
            if is_gone(error) and run_id is not None:
                raise not_found(run_id) from None
            if not is_passing(error):
                raise BideError(f"Temporal refused the request: {error.message}") from None
            if not patient:
                raise UnavailableError(
                    f"Temporal did not answer: {error.message}. Check that the server is up, then try again."
                ) from None
            if not warned and error.status in (RPCStatusCode.UNAVAILABLE, RPCStatusCode.NOT_FOUND):
                warned = True
                logger.warning("Temporal is not answering (%s). Waiting for it to come back.", error.message)
        await asyncio.sleep(0.25)


def not_found(run_id: str) -> RunNotFoundError:
    return RunNotFoundError(
        f"There is no run {clip(run_id, 200)!r} in this namespace. Check the id against engine.runs() or `bide runs`. "
        "Temporal forgets a finished run when the namespace's retention has passed."
    )


async def unwrapped(work: Awaitable[T]) -> T:
    """Await something that converts payloads. The SDK wraps the store's errors, which are the ones worth reading."""
    try:
        return await work
    except TemporalError as error:
        if isinstance(error.__cause__, BideError):
            raise error.__cause__ from None
        raise
