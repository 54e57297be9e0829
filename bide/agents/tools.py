"""Tools: functions that a model may call, and the safeguards that each one asks for."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from copy import copy
from dataclasses import dataclass
from types import MethodType
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

from bide.agents.context import ToolContext, ToolInterrupt
from bide.agents.signatures import Signature, accepts, layers
from bide.core.data import Duration, seconds
from bide.core.errors import ConfigurationError
from bide.core.protocol import ToolSpec

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

Hold = bool | ToolInterrupt | None
Approval = bool | Callable[[ToolContext, dict[str, Any]], Hold | Awaitable[Hold]]


class Options(TypedDict, total=False):
    approval: Approval
    idempotent: bool
    inline: bool
    timeout: Duration | None
    on_unknown: Literal["report", "ask"]
    task_queue: str | None


@dataclass(frozen=True)
class Policy:
    """How a tool is run. Each default is the safe one."""

    approval: Approval = False
    idempotent: bool = False
    inline: bool = False
    timeout: Duration | None = 300
    on_unknown: Literal["report", "ask"] = "report"
    task_queue: str | None = None

    @classmethod
    def of(cls, tool: str, options: Mapping[str, Any]) -> "Policy":
        if unknown := options.keys() - Options.__annotations__.keys():
            raise ConfigurationError(
                f"Tool {tool!r} was given {min(unknown)}=, which is none of {', '.join(Options.__annotations__)}."
            )
        policy = cls(**options)

        def require(holds: object, rule: str) -> None:
            if not holds:
                raise ConfigurationError(f"Tool {tool!r}: {rule}.")

        approval, queue = policy.approval, policy.task_queue
        require(
            isinstance(approval, bool) or accepts(approval, 2),
            "approval= must be True, False or a function of (ctx, arguments)",
        )
        require(policy.on_unknown in ("report", "ask"), 'on_unknown= must be "report" or "ask"')
        require(type(policy.idempotent) is type(policy.inline) is bool, "idempotent= and inline= must be True or False")
        require(queue is None or (isinstance(queue, str) and queue.strip()), "task_queue= must be a queue's name")
        require(seconds(policy.timeout, f"The timeout of tool {tool!r}") != 0, "timeout= must be above zero, or None")
        if policy.inline:
            require(queue is None, "inline=True runs on the run's own worker, so leave out task_queue=")
            require(options.get("idempotent", True), "inline=True may run twice, so leave out idempotent=False")
        return policy

    @property
    def repeatable(self) -> bool:
        return self.idempotent or self.inline


class OutcomeUnknown(Exception):
    """Raised by a tool that lost touch with a call that it had passed on. The message completes "because"."""


class AnyTool(ABC):
    """A function or an MCP server's tool, as the tool activity uses it."""

    name: str
    description: str
    parameters: dict[str, Any]
    policy: Policy
    is_sync: bool = False

    @abstractmethod
    def bind(self, raw: dict[str, Any], shown: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Validate arguments, keeping those in `shown` as they were. Returns them for `invoke`, and as JSON."""

    @abstractmethod
    def invoke(self, ctx: ToolContext, arguments: dict[str, Any]) -> Any:
        """Call the tool. Unless it `is_sync`, this returns an awaitable."""

    def spec(self, name: str) -> ToolSpec:
        return ToolSpec(
            name=name,
            description=self.description,
            parameters=json.dumps(self.parameters),
            idempotent=self.policy.repeatable,
            inline=self.policy.inline,
            timeout=seconds(self.policy.timeout, "timeout"),
            on_unknown=self.policy.on_unknown,
            task_queue=self.policy.task_queue,
        )


class ToolSource(ABC):
    """Tools that are known only once a worker asks for them. Both methods run on the engine's event loop."""

    @abstractmethod
    async def tools(self, *, fresh: bool) -> Mapping[str, AnyTool]:
        """The tools by name. A new run asks for `fresh` ones."""

    @abstractmethod
    async def close(self) -> None: ...


class Tool(AnyTool, Generic[P, R]):
    """What `@tool` makes of a function. Calling it calls the function."""

    def __init__(self, fn: Callable[P, R], name: str | None, options: Mapping[str, Any]) -> None:
        # A tool inside a partial, a decorator or another tool keeps its options: its safeguards above all.
        inner = next((each for each in layers(fn) if isinstance(each, Tool)), None)
        self._options: Mapping[str, Any] = {**inner._options, **options} if inner else options
        self.__wrapped__: Callable[P, R] = fn.__wrapped__ if isinstance(fn, Tool) else fn
        self._signature = Signature(self.__wrapped__)
        self.__name__ = self.name = name or (inner.name if inner else self._signature.name)
        self.__doc__ = fn.__doc__
        self.description, self.parameters = self._signature.description, self._signature.schema
        self.policy = Policy.of(self.name, self._options)
        self.is_sync = self._signature.is_sync

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(self: "Tool[Concatenate[Any, Q], R]", instance: object, owner: type | None = None) -> "Tool[Q, R]": ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it is each instance's own tool."""
        if instance is None or not self._signature.lacks_self:
            return self
        bound = copy(self)
        bound.__wrapped__ = MethodType(self.__wrapped__, instance)
        bound._signature = self._signature.of_method(bound.__wrapped__)
        return bound

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.__wrapped__(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def bind(self, raw: dict[str, Any], shown: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._signature.bind(raw, shown)

    def invoke(self, ctx: ToolContext, arguments: dict[str, Any]) -> Any:
        return self._signature.call(ctx, arguments)


@overload
def tool(fn: Callable[P, R], /, *, name: str | None = None, **options: Unpack[Options]) -> Tool[P, R]: ...


@overload
def tool(name: str | None = None, **options: Unpack[Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...


def tool(fn: Any = None, /, name: str | None = None, **options: Any) -> Any:  # type: ignore[misc]
    """Make a function a tool. Its signature and docstring are what the model sees.

    Args:
        name: What the model calls it. By default, the function's name.
        approval: True, or a function of `(ctx, arguments)` that returns a bool or a `ToolInterrupt`.
        idempotent: Calling it twice does no harm, so a failed call is tried again, three times in all.
        inline: It is short and harmless to repeat, so it runs as a local activity, which is faster.
        timeout: How long one attempt may take. The default is 300 seconds.
        on_unknown: With "ask", a person decides about a call whose outcome is unknown, and not the model.
        task_queue: The queue of the workers that run it.
    """
    if isinstance(fn, str) or fn is None:
        return lambda function: tool(function, name=fn or name, **options)
    return Tool(fn, name, options)


def as_tool(given: Any) -> AnyTool:
    """A member of `tools=`, ready to be called."""
    made = given if isinstance(given, AnyTool) else Tool(given, None, {})
    if isinstance(made, Tool) and made._signature.lacks_self:
        raise ConfigurationError(f"Tool {made.name!r} is a method with no instance. Pass instance.{made.name}.")
    return made


def check_name(name: Any, what: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise ConfigurationError(
            f"{what} would be called {name!r}, but providers take only 1 to 64 letters, digits, _ and -. "
            'Name it with @tool(name=...), or in a map: tools={"name": ...}.'
        )
