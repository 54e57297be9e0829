"""Read a function's signature and docstring as a schema, and call the function with arguments that fit it."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo

from bide.agents.context import ToolContext
from bide.agents.schemas import Shape, no_schema, same
from bide.core.data import explain
from bide.core.errors import ConfigurationError


class Signature:
    def __init__(self, fn: Callable[..., Any]) -> None:
        from docstring_parser import parse

        if not callable(fn):
            raise ConfigurationError(
                f"A {type(fn).__name__} is no tool. Pass a function, a @tool, a Toolkit, an Agent or an MCP server."
            )
        source = fn.func if isinstance(fn, functools.partial) else fn
        self.name: str = getattr(source, "__name__", type(source).__name__)
        self._fn = fn
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise ConfigurationError(f"Tool {self.name!r} is a generator. Return one value, and use ctx.emit for more.")
        try:
            parameters = inspect.signature(fn, eval_str=True).parameters
        except (NameError, AttributeError, ValueError, TypeError) as error:
            raise no_schema(f"Tool {self.name!r}", error) from None
        bound = fn.keywords if isinstance(fn, functools.partial) else {}
        self._parameters = [each for each in parameters.values() if each.name not in bound]
        self._contexts = {each.name for each in self._parameters if _is_context(each.annotation)}

        docstring = parse(inspect.getdoc(source) or "")
        self.description = (docstring.description or "").strip()
        described = {each.arg_name: each.description for each in docstring.params}
        self._names = [each.name for each in self._parameters if each.name not in self._contexts]
        # Fields get neutral names, so that a parameter may be called `json`, `schema` or `_from`.
        fields: Any = {
            f"p{i}": self._field(parameters[name], described.get(name)) for i, name in enumerate(self._names)
        }
        try:
            model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
        except PydanticUserError as error:
            raise no_schema(f"Tool {self.name!r}", error) from None
        self._shape = Shape(model, f"Tool {self.name!r}")
        self.schema = {name: value for name, value in self._shape.schema.items() if name != "title"}

    def bind(self, raw: dict[str, Any], shown: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Raises `ValueError`, with a message that is fit to be recorded."""
        try:
            model = self._shape.restore(raw, shown) if shown else self._shape.parse(raw)
        except ValidationError as error:
            raise ValueError(explain(error)) from None
        arguments = dict(zip(self._names, vars(model).values(), strict=True))
        plain = self._shape.plain(model)
        for name in shown.keys() & plain.keys():
            if type(arguments[name]) in (str, int, float, bool) and type(arguments[name]) is type(shown[name]):
                arguments[name] = plain[name] = shown[name]
            elif not same(plain[name], shown[name]):
                raise ValueError(f"{name}: it no longer validates to the value that was shown")
        return arguments, plain

    def call(self, ctx: ToolContext, arguments: dict[str, Any]) -> Any:
        values = arguments | dict.fromkeys(self._contexts, ctx)
        by_position = [values.pop(each.name) for each in self._parameters if each.kind is each.POSITIONAL_ONLY]
        return self._fn(*by_position, **values)

    def _field(self, parameter: inspect.Parameter, description: str | None) -> tuple[Any, Any]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise ConfigurationError(f"Tool {self.name!r} takes {parameter}, which has no schema. Name each parameter.")
        if parameter.annotation is parameter.empty:
            hint = " For a method, pass the bound one: tool(obj.method)." if parameter.name == "self" else ""
            raise ConfigurationError(
                f"Parameter {parameter.name!r} of tool {self.name!r} has no type, so it has no schema. Annotate it."
                + hint
            )
        annotation, default = parameter.annotation, parameter.default
        base, *metadata = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
        description = next((each for each in metadata if isinstance(each, str)), description)
        if description:
            metadata.insert(0, Field(description=description))
        if isinstance(default, FieldInfo):
            metadata.append(default)
        plain_default = ... if default is parameter.empty or isinstance(default, FieldInfo) else default
        field = Field(alias=parameter.name) if plain_default is ... else Field(plain_default, alias=parameter.name)
        return (Annotated[base, *metadata] if metadata else base), field


def _is_context(annotation: Any) -> bool:
    return annotation is ToolContext or ToolContext in get_args(annotation)
