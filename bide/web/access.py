"""Who a caller is, and what they may see, answer and start."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, Self, get_args

from bide.client.listing import belongs
from bide.core.data import digest
from bide.core.errors import BideError, ConfigurationError
from bide.core.interrupts import Interrupt
from bide.core.results import RunInfo

Option = Literal["user_id", "labels", "context", "model", "params", "prompts"]
OPTIONS: tuple[Option, ...] = get_args(Option)

logger = logging.getLogger("bide.web")


class NotAuthenticatedError(BideError):
    """`authorize` does not know the caller."""


class ForbiddenError(BideError):
    """The caller may not do this."""


@dataclass(frozen=True)
class Access:
    """What `authorize` returns. It must say whose runs the caller sees, and it allows nothing else unless told to."""

    by: str
    """The name that the caller's answers are recorded under."""
    _: KW_ONLY
    user_id: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    """With `user_id`, the caller's scope: they see only runs that have these, and the runs that they start get them."""
    all_runs: bool = False
    answer: bool | Callable[[Interrupt], bool | Awaitable[bool]] = False
    """A function must allow both the interrupt as shown and, after an edit, as it would run."""
    start: bool | Collection[str] = False
    """The names of the agents that they may start, or True for any."""
    manage: bool = False
    """Whether they may cancel, retry and send messages to the runs that they see."""
    context: Any = None
    """The `context` of the runs that they start."""
    may_set: Collection[Option] = ()
    """The options that a request to start may hold, beyond the harmless ones."""

    def __post_init__(self) -> None:
        scope = [*self.labels, *self.labels.values(), *([] if self.user_id is None else [self.user_id])]
        if not all(isinstance(each, str) and each for each in (self.by, *scope)):
            raise ConfigurationError("by, user_id and labels of an Access are text that is not empty.")
        # A user whose tenant turns out to be None must not become an admin.
        if bool(scope) == bool(self.all_runs):
            raise ConfigurationError("Say whose runs an Access sees: give user_id= or labels=, or else all_runs=True.")
        if not isinstance(self.start, bool) and (
            isinstance(self.start, str) or not all(isinstance(each, str) for each in self.start)
        ):
            raise ConfigurationError('start= is True, False or a list of agents\' names, such as ["support"].')
        if not set(self.may_set) <= set(OPTIONS):
            raise ConfigurationError(f"may_set= is a list of some of {', '.join(OPTIONS)}.")
        if not (isinstance(self.answer, bool) or callable(self.answer)):
            raise ConfigurationError("answer= is True, False or a function of the interrupt.")

    @classmethod
    def admin(cls, by: str, **changes: Any) -> Self:
        """Sees, answers, starts and manages every run, and may give a run any `user_id` and `labels`."""
        return replace(
            cls(by, all_runs=True, answer=True, start=True, manage=True, may_set=("user_id", "labels")), **changes
        )

    def scoped(self, name: str) -> str:
        """What a session id or run id that this caller chooses is really called. No two scopes share one."""
        prefix = "" if self.all_runs else f"{digest(self.user_id, dict(self.labels))[:24]}:"
        return prefix + name.removeprefix(prefix)

    def sees(self, run: RunInfo) -> bool:
        return belongs(run, self.user_id, self.labels)

    async def may_answer(self, interrupt: Interrupt) -> bool:
        if isinstance(self.answer, bool):
            return self.answer
        try:
            verdict = self.answer(interrupt)
            return bool(await verdict if inspect.isawaitable(verdict) else verdict)
        except Exception:
            # A rule written for one tool must not take the whole inbox down when another tool asks.
            logger.exception("The answer= rule raised for a call to %r, which counts as a no.", interrupt.tool)
            return False

    def within(self, user_id: str | None, labels: Mapping[str, str]) -> tuple[str | None, dict[str, str]]:
        """A request's own `user_id` and `labels`, joined with the scope."""
        differs = self.user_id is not None and user_id not in (None, self.user_id)
        if differs or any(labels.get(name, value) != value for name, value in self.labels.items()):
            raise ForbiddenError("That user_id or label is outside what you may see. Leave it out.")
        return self.user_id or user_id, {**labels, **self.labels}
