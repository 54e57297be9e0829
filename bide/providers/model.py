"""What every model offers, whichever wire API it speaks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from bide.core.messages import Message, Reply


@dataclass(frozen=True)
class ToolSchema:
    name: str
    description: str
    parameters: str
    """A JSON Schema with an object root, as JSON text."""


@dataclass(kw_only=True)
class ModelRequest:
    """One request. Every call in `messages` is followed by its result, in call order."""

    messages: Sequence[Message]
    instructions: str = ""
    tools: Sequence[ToolSchema] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    output_schema: str | None = None
    """A JSON Schema with an object root, as JSON text, for the provider's own structured output."""
    cache_key: str | None = None
    """The same for all requests of one conversation."""


Listener = Callable[[str | None, str], None]
"""Gets each new piece of a reply: `(None, text)` for its text, `(tool name, text)` for a call's arguments."""


class Model(ABC):
    """A model behind one wire API."""

    provider: ClassVar[str]

    def __init__(self, id: str) -> None:
        self.id = id

    def __str__(self) -> str:
        return f"{self.provider}:{self.id}"

    @abstractmethod
    def takes(self, param: str) -> bool:
        """Whether this model accepts a generation parameter."""

    @abstractmethod
    async def complete(self, request: ModelRequest, listener: Listener | None = None) -> Reply:
        """Stream one reply, or raise `ProviderError`. Parameters that the model does not take are left out."""

    def check(self) -> None:
        """Raise `ConfigurationError` if this process cannot call the model, say for want of a key."""

    async def close(self) -> None:
        """Close the connections that bide opened on the running event loop."""
