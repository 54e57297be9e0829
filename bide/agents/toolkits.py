"""Groups of tools, and the one name that each of an agent's tools goes by."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from bide.agents.tools import AnyTool, as_tool
from bide.core.data import digest
from bide.core.errors import ConfigurationError

# Providers take names of 64 characters. A longer one keeps this many, and ends in a digest.
_KEPT = 57


class Toolkit:
    """A named group of tools. `Toolkit("crm", [find_customer])` offers `crmFindCustomer`."""

    def __init__(self, id: str, tools: Iterable[Any] | Mapping[str, Any]) -> None:
        if not isinstance(id, str) or not id.strip():
            raise ConfigurationError(f'A toolkit needs an id, not {id!r}. Write Toolkit("crm", [...]).')
        self.id = id
        self.tools: dict[str, AnyTool] = {}
        for key, each in named(tools):
            if not callable(each) and not isinstance(each, AnyTool):
                raise ConfigurationError(
                    f"Toolkit {id!r} holds only functions and tools, and was given a value of type "
                    f"{type(each).__name__}. An agent, an MCP server or another toolkit goes in the agent's tools=."
                )
            made = as_tool(each)
            if self.tools.setdefault(key or made.name, made) is not made:
                raise ConfigurationError(f"Toolkit {id!r} has two tools named {key or made.name!r}. Rename one.")


def named(tools: Iterable[Any] | Mapping[str, Any]) -> list[tuple[str | None, Any]]:
    """Each member of `tools=` with its key, which is None in a list."""
    if isinstance(tools, Mapping):
        return list(tools.items())
    if not isinstance(tools, Iterable) or isinstance(tools, str):
        raise ConfigurationError("tools= takes a list, or a map from name to tool. Write tools=[...].")
    return [(None, each) for each in tools]


def flatten(kits: list[tuple[str, Toolkit]], taken: Iterable[str]) -> list[tuple[str, AnyTool]]:
    """Each of the kits' tools, with the name that its kit's id and its own name make."""
    members = [(kit_id, name, each) for kit_id, kit in kits for name, each in kit.tools.items()]
    names = distinct([(_camel_case(f"{kit_id} {name}"), (kit_id, name)) for kit_id, name, _ in members], taken)
    return [(name, each) for name, (_, _, each) in zip(names, members, strict=True)]


def distinct(wanted: list[tuple[str, tuple[str, ...]]], taken: Iterable[str] = ()) -> list[str]:
    """All that would share a name get a suffix from their own ids, so order plays no part."""
    uses = Counter([*(name for name, _ in wanted), *taken])
    return [name if uses[name] == 1 and 0 < len(name) <= 64 else _with_digest(name, *ids) for name, ids in wanted]


def prefixed(prefix: str | None, name: str) -> str:
    """The name of a source's tool, under the key that the source has in a tool map."""
    whole = f"{prefix}_{name}" if prefix else name
    return whole if len(whole) <= 64 else _with_digest(whole, whole)


def may_have_prefix(name: str, prefix: str | None) -> bool:
    return not prefix or name.startswith(f"{prefix}_"[:_KEPT])


def _with_digest(name: str, *ids: str) -> str:
    return f"{name[:_KEPT]}_{digest(*ids)[:6]}"


def _camel_case(text: str) -> str:
    words = [word.lower() if word.isupper() else word for word in re.findall(r"[A-Za-z0-9]+", text)]
    joined = "".join(word[0].upper() + word[1:] for word in words)
    return joined[:1].lower() + joined[1:]
