"""Fit a JSON Schema to what a provider takes, losing no valid answer."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from bide.providers.draft import Json

_STRICT_KEYWORDS = {
    "type", "properties", "required", "additionalProperties", "items", "anyOf", "enum", "const", "$ref", "$defs",
    "title", "description", "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
    "multipleOf", "minItems", "maxItems",
}  # fmt: skip
_STRICT_FORMATS = {None, "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
# Anthropic compiles a schema to a grammar, and refuses one with more fields of these kinds.
_MOST_OPTIONAL_FIELDS = 24
_MOST_UNION_FIELDS = 16


def openai_schema(text: str) -> Json:
    """The schema with `items` on every array. OpenAI refuses an array without, which is how a tuple is written."""
    schema: Json = json.loads(text)
    for node in list(_nodes(schema)):
        if node.get("type") == "array" and "items" not in node:
            members = node.get("prefixItems")
            node["items"] = {"anyOf": members} if members and "maxItems" in node else {}
    return schema


@lru_cache(maxsize=256)
def openai_format(text: str) -> Json:
    """The `json_schema` format of both OpenAI APIs: strict if the schema can be, else as it was given."""
    schema = json.loads(text)
    strict = _is_closed(schema) and all(map(_make_strict, _nodes(schema)))
    return {"name": "output", "schema": schema if strict else openai_schema(text), "strict": strict}


@lru_cache(maxsize=256)
def anthropic_format(text: str) -> Json | None:
    """Anthropic's format, which is always strict, or None for a schema that it cannot hold."""
    from anthropic import transform_schema

    schema = json.loads(text)
    if not _is_closed(schema) or _is_recursive(schema) or _is_too_wide(schema):
        return None
    return {"type": "json_schema", "schema": transform_schema(schema)}


def _nodes(schema: Any) -> Iterator[Json]:
    """The schema and all inside it. One from an MCP server may have anything in place of a keyword's value."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            for inner in value.values():
                yield from _nodes(inner)
        elif keyword in ("anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalProperties"):
            for inner in value if isinstance(value, list) else [value]:
                yield from _nodes(inner)


def _is_closed(schema: Json) -> bool:
    """Whether every value has a type, and every object a fixed set of keys."""
    return all(
        node.keys() & {"type", "$ref", "anyOf", "oneOf", "enum", "const"}
        and not (node.get("additionalProperties") or node.get("additionalProperties") == {})
        and (node.get("type") != "object" or "properties" in node)
        and (node.get("type") != "array" or "items" in node)
        for node in _nodes(schema)
    )


def _is_recursive(schema: Json) -> bool:
    targets = {f"#/$defs/{name}": inner for name, inner in schema.get("$defs", {}).items()} | {"#": schema}
    waiting = {name: {node["$ref"] for node in _nodes(inner) if "$ref" in node} for name, inner in targets.items()}
    while leaves := [name for name, refs in waiting.items() if not refs & waiting.keys()]:
        for name in leaves:
            del waiting[name]
    return bool(waiting)


def _is_too_wide(schema: Json) -> bool:
    optional = unions = 0
    for node in _nodes(schema):
        for name, field in node.get("properties", {}).items():
            optional += name not in node.get("required", ())
            unions += "anyOf" in field or "oneOf" in field
    return optional > _MOST_OPTIONAL_FIELDS or unions > _MOST_UNION_FIELDS


def _make_strict(node: Json) -> bool:
    """Rewrite one node in place, and say whether strict mode takes the result."""
    for annotation in ("default", "discriminator", "examples"):
        node.pop(annotation, None)
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if "$ref" in node and "description" in node:
        # Strict mode allows nothing beside a reference.
        node["anyOf"] = [{"$ref": node.pop("$ref")}]
    if properties := node.get("properties"):
        # Strict mode has no optional field. Requiring one is harmless only if null is its default.
        optional = properties.keys() - set(node.get("required", ()))
        if any(properties[name].get("default", ...) is not None for name in optional):
            return False
    if properties is not None:
        node.update(required=list(properties), additionalProperties=False)
    return node.keys() <= _STRICT_KEYWORDS and node.get("format") in _STRICT_FORMATS
