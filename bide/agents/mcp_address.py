"""How to reach an MCP server, and how to keep the credentials in that out of whatever the server says."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from bide.core.errors import ConfigurationError

_SECRET_NAME = re.compile(r"key|token|secret|passw|auth|credential|cookie|signature|(?<![a-z])(pat|pwd|sig)\b", re.I)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_SHORTEST_SECRET = 6


@dataclass(frozen=True, repr=False)
class Address:
    name: str
    command: str
    args: list[str]
    env: dict[str, str]
    cwd: Path | None
    url: str
    headers: dict[str, str]

    @classmethod
    def of(cls, command: Any, args: Any, env: Any, cwd: Any, url: Any, headers: Any, name: str | None) -> "Address":
        """Check what the user gave. No error repeats a value, since any may be a credential."""
        command, url = (str(each or "").strip() for each in (command, url))
        if "://" in command.partition(" ")[0] and not url:
            command, url = "", command
        if bool(command) == bool(url) or (headers if command else args or env or cwd):
            raise ConfigurationError(
                "MCPServer takes either a command, with args=, env= and cwd=, or url=, with headers=."
            )
        if isinstance(args, str) or not isinstance(args, Sequence):
            raise ConfigurationError('MCPServer takes args= as a list, as in MCPServer("uvx", ["mcp-server-time"]).')
        headers = {key.strip(): value.strip() for key, value in _texts(headers, "headers").items()}
        for key, value in headers.items():
            if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", key, re.ASCII) and value.isascii() and value.isprintable()):
                raise ConfigurationError("A header of an MCPServer has a line break or another character out of place.")
        own_name = _host(url) if url else Path(command.split()[0]).name
        return cls(
            name=name or own_name,
            command=os.path.expanduser(command),
            args=list(map(str, args)),
            env=_texts(env, "env"),
            cwd=Path(cwd).expanduser() if cwd else None,
            url=url,
            headers=headers,
        )

    def __str__(self) -> str:
        return f"MCP server {self.name!r}"

    def hide_in_error(self, text: str) -> str:
        """Any value may be a credential, and an error is where a server would repeat it."""
        return self._any_value.sub("[hidden]", text)

    def hide_in_result(self, text: str) -> str:
        """Only what is named as a credential, since a result may well hold a setting such as a folder or a region."""
        return self._credential.sub("[hidden]", text)

    @cached_property
    def _any_value(self) -> re.Pattern[str]:
        return _any_of([value for value, _ in self._values()])

    @cached_property
    def _credential(self) -> re.Pattern[str]:
        return _any_of([value for value, is_credential in self._values() if is_credential])

    def _values(self) -> Iterator[tuple[str, bool]]:
        url = urlsplit(self.url)
        for name, value in (*self.headers.items(), *self.env.items(), *parse_qsl(url.query)):
            named = bool(_SECRET_NAME.search(name))
            yield value, named
            if named:  # As in "Bearer TOKEN" and "a=TOKEN; b=TOKEN".
                yield from ((word, True) for word in re.split(r"[\s;,=]", value)[1:] if len(word) >= 8)
        for before, arg in zip(["", *self.args], self.args, strict=False):
            flag, _, value = arg.partition("=") if arg.startswith("-") else (before, "", arg)
            if flag.startswith("-") and _SECRET_NAME.search(flag):
                yield value, True
        for text in (self.url, *self.args, *self.env.values()):
            yield from ((unquote(password), True) for password in _URL_PASSWORD.findall(text))
        yield from ((unquote(part), False) for part in (url.username or "", *url.path.split("/")))


def _any_of(values: list[str]) -> re.Pattern[str]:
    forms = {
        form
        for value in values
        if len(value) >= _SHORTEST_SECRET
        for form in (value, quote(value), quote(value, safe=""), json.dumps(value)[1:-1])
    }
    return re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))) or "(?!)")


def _texts(values: Any, option: str) -> dict[str, str]:
    if not isinstance(values or {}, Mapping):
        raise ConfigurationError(f"MCPServer takes {option}= as a map from name to text.")
    for key, value in (values or {}).items():
        if value is None:
            raise ConfigurationError(f"{option}[{key!r}] of an MCPServer is None. Set it, or leave it out.")
    return {str(key): str(value) for key, value in (values or {}).items()}


def _host(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and url.isprintable():
            return f"{parts.hostname}:{parts.port}" if parts.port else parts.hostname
    except ValueError:
        pass
    raise ConfigurationError("The url of an MCPServer must be like https://host/mcp or http://host:port/mcp.")
