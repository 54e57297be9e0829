"""Check JSON against a JSON Schema, where no Python type is at hand."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema


def schema_problems(value: Any, schema: dict[str, Any]) -> list[str]:
    """The first few ways in which a value misses a schema."""
    from jsonschema.exceptions import best_match
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    try:
        # The empty registry keeps a reference to a URL from being fetched.
        validator = _with_linear_patterns(validator_for(schema, Draft202012Validator))(schema, registry=Registry())
        errors = [best_match([each]) for each in islice(validator.iter_errors(value), 10)]
    except Exception:  # The schema cannot be applied. The tool's own validation, or its server's, still follows.
        return []
    return [_describe(".".join(map(str, each.absolute_path)), each.message) for each in errors]


def _describe(path: str, message: str) -> str:
    message = message if len(message) < 400 else f"{message[:100]}…{message[-200:]}"  # It quotes the whole value.
    return f"{path}: {message}" if path else message


@cache
def _with_linear_patterns(validator: Any) -> Any:
    """Python's `re` can take minutes over an ordinary sentence. pydantic's engine cannot."""
    from jsonschema import ValidationError
    from jsonschema.validators import extend

    def pattern(_: Any, expression: str, value: Any, schema: Any) -> Iterator[ValidationError]:
        with suppress(SchemaError):
            matcher = SchemaValidator(core_schema.str_schema(pattern=expression))
            if isinstance(value, str) and not matcher.isinstance_python(value):
                yield ValidationError(f"{value!r} does not match {expression!r}")

    return extend(validator, {"pattern": pattern})  # type: ignore[no-untyped-call]
