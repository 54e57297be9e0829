"""A conversation that bide keeps."""

from bide.client.connection import Connection
from bide.core.errors import ConfigurationError
from bide.core.transcript import Prompt, prompts_of
from bide.store.sessions import Lease


class Session:
    def __init__(self, connection: Connection, id: str) -> None:
        if not isinstance(id, str) or not id:
            raise ConfigurationError(f"A session's id is the text that was passed as session=, not {id!r}.")
        self.id = id
        self._pages, self._lease = connection.pages, Lease(connection.access, connection.client, id)

    async def prompts(self) -> list[Prompt]:
        """Its turns, oldest first. One in progress is there up to its last pause."""
        entries = await self._pages.entries((await self._lease.read()).page)
        return [prompt.model_copy(deep=True) for prompt in prompts_of(entries)]

    async def delete(self) -> None:
        """Forget it, unless a run is using it. `bide prune` erases its text once Temporal has forgotten its runs."""
        await self._lease.delete()
