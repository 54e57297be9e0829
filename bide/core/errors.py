"""Every error that bide raises, and how one crosses Temporal as its own type."""

from collections.abc import Sequence
from typing import Any, ClassVar


class BideError(Exception):
    """The root of bide's errors. When a run has failed or was cancelled, `messages` is its conversation."""

    fields: ClassVar[tuple[str, ...]] = ()
    """The keyword arguments that travel with the message."""

    run_id: str | None = None
    messages: Sequence[Any] = ()

    def details(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.fields}


class ConfigurationError(BideError):
    """An agent, a tool, a setting or a start request cannot work as given."""


class UnavailableError(BideError):
    """Temporal, the store or a worker that has the agent cannot be reached."""


class ProviderError(BideError):
    """A model call failed. The message holds no credential."""

    fields = ("retryable", "status", "retry_after", "context_full")

    def __init__(
        self,
        message: str,
        *,
        retryable: bool = False,
        status: int | None = None,
        retry_after: float | None = None,
        context_full: bool = False,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.status = status
        self.retry_after = retry_after
        self.context_full = context_full


class OutputError(BideError):
    """The model gave no usable typed answer. `reply` is the start of what it wrote."""

    fields = ("reply",)

    def __init__(self, message: str, *, reply: str = "") -> None:
        super().__init__(message)
        self.reply = reply


class OutputParseError(OutputError):
    """The reply held no complete JSON answer: it was empty, malformed, cut off or refused."""


class OutputValidationError(OutputError):
    """The reply held JSON that does not fit the agent's `output` type."""


class RunNotFoundError(BideError):
    """Temporal holds no run with this id."""


class RunConflictError(BideError):
    """The run is not in a state that allows this: its id is taken, it has finished, or it has not failed."""


class SessionBusyError(BideError):
    """Another run is writing to the session."""


class RunSuspendedError(SessionBusyError):
    """The conversation belongs to a run that is waiting for an answer."""


class InterruptNotPendingError(BideError):
    """The interrupt is unknown, answered, expired or withdrawn, so the answer changed nothing."""


class InvalidAnswerError(BideError):
    """The answer does not fit the interrupt, which stays open."""


class LimitExceededError(BideError):
    """A run reached `max_iterations` or `token_budget`, or a value is past a stated limit."""


class RunCancelledError(BideError):
    """The run was cancelled or terminated."""


class ToolError(BideError):
    """Raise this in a tool to tell the model why the call failed. It says that nothing took effect."""


def revive(kind: str | None, message: str, details: dict[str, Any]) -> BideError:
    """Rebuild an error from its class name. One that this release does not know becomes a `BideError`."""
    found = globals().get(kind or "")
    cls = found if isinstance(found, type) and issubclass(found, BideError) else BideError
    return cls(message, **{name: details[name] for name in cls.fields if name in details})
