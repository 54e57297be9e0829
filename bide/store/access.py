"""What a worker and a client each do when the store is missing or away."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from bide.core.errors import ConfigurationError, UnavailableError
from bide.store.sql import Store

T = TypeVar("T")

logger = logging.getLogger("bide")


class Access:
    """The store as one side uses it. A worker waits out an outage; a client is told at once."""

    def __init__(self, store: Store | None, *, patient: bool) -> None:
        self.store, self.patient = store, patient

    async def __call__(self, work: Callable[[Store], Awaitable[T]]) -> T:
        if self.store is None:
            raise ConfigurationError(
                "This needs the store, which holds sessions and values over 32 KiB, and this engine has none. "
                "Pass store= or set BIDE_STORE to the URL that the workers use."
            )
        delay = 0.1
        while True:
            try:
                return await work(self.store)
            except UnavailableError as error:
                if not self.patient:
                    raise
                logger.warning("%s Trying again in %.1f s.", error, delay)
            await asyncio.sleep(delay)
            delay = min(2 * delay, 3)
