"""Wrappers around each model call and tool call. They run inside the activity, once per attempt."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from bide.agents.context import ToolContext
from bide.providers.model import Model, ModelRequest


@dataclass(kw_only=True)
class ModelCall(ModelRequest):
    """A request on its way to a model. `next(call)` gives the `Reply`. Replace a message, never change one."""

    kind: Literal["model"] = "model"
    model: Model
    agent: str
    run_id: str
    user_id: str | None
    context: Any

    @property
    def name(self) -> str:
        return str(self.model)


@dataclass(kw_only=True)
class ToolUse:
    """A call on its way into a tool, validated and approved. `next(call)` gives what the tool returns."""

    kind: Literal["tool"] = "tool"
    name: str
    arguments: dict[str, Any]
    agent: str
    ctx: ToolContext


Next = Callable[[Any], Awaitable[Any]]
Middleware = Callable[[Any, Next], Awaitable[Any]]


def wrap(middleware: Sequence[Middleware], innermost: Next) -> Next:
    """The first in the list is the outermost."""
    for each in reversed(middleware):
        innermost = partial(_through, each, innermost)
    return innermost


async def _through(middleware: Middleware, following: Next, call: Any) -> Any:
    outcome: Any = middleware(call, following)
    # `return next(call)` without its await is an easy slip, and would report a call that never ran as done.
    while inspect.isawaitable(outcome):
        outcome = await outcome
    return outcome
