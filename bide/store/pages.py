"""Transcripts in the store, as chains of sealed pages. A page never changes, so it can be cached anywhere."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec

from bide.core.data import dump
from bide.core.errors import ConfigurationError
from bide.core.protocol import Page, Snapshot
from bide.core.transcript import Entry
from bide.store.access import Access

_PAGE_BYTES = 8_000_000
_CACHE_BYTES = 128_000_000
_OVERHEAD_PER_ENTRY = 1_000


class Link(NamedTuple):
    key: str
    parent: str | None
    page: Page
    size: int


class Pages:
    def __init__(self, access: Access, codec: PayloadCodec | None) -> None:
        self._access, self._codec = access, codec
        self._cache: LRUCache[str, Link] = LRUCache(_CACHE_BYTES, getsizeof=lambda link: link.size)
        self._lock = threading.Lock()

    async def seal(self, parent: str | None, turn: str, entries: Sequence[Entry], run_id: str) -> str | None:
        """Add entries to the chain that ends at `parent`, and return its new end."""
        batch: list[Entry] = []
        size = 0
        for index, entry in enumerate(entries, 1):
            batch.append(entry)
            size += len(dump(entry))
            if size > _PAGE_BYTES or index == len(entries):
                parent = await self._write(parent, Page(turn=turn, entries=batch), run_id)
                batch, size = [], 0
        return parent

    async def chain(self, end: str | None) -> list[Link]:
        """The pages up to `end`, oldest first."""
        newest_first: list[Link] = []
        with self._lock:
            while end and (link := self._cache.get(end)):
                newest_first.append(link)
                end = link.parent
        return (await self._read(end) if end else []) + newest_first[::-1]

    async def entries(self, end: str | None) -> list[Entry]:
        return [entry for link in await self.chain(end) for entry in link.page.entries]

    async def transcript(self, snapshot: Snapshot) -> list[Entry]:
        return await self.entries(snapshot.page) + snapshot.tail

    async def _write(self, parent: str | None, page: Page, run_id: str) -> str:
        payload = Payload(metadata={"encoding": b"json/plain"}, data=dump(page))
        [encoded] = await self._codec.encode([payload]) if self._codec else [payload]
        value = encoded.SerializeToString(deterministic=True)
        [key] = await self._access(lambda store: store.put([value], run_id=run_id, parent=parent))
        self._remember(key, parent, page, len(payload.data))
        return key

    async def _read(self, end: str) -> list[Link]:
        keys = await self._access(lambda store: store.ancestry(end))
        with self._lock:
            links = {key: link for key in keys if (link := self._cache.get(key))}
        missing = [key for key in keys if key not in links]
        payloads = [Payload.FromString(value) for value in await self._access(lambda store: store.get(missing))]
        parents = dict(zip(keys, [None, *keys], strict=False))
        for key, payload in zip(missing, await self._codec.decode(payloads) if self._codec else payloads, strict=True):
            if payload.metadata.get("encoding") != b"json/plain":
                raise ConfigurationError(
                    "This conversation is encrypted. Pass the codec= (for the command line, --codec) of the workers."
                )
            links[key] = self._remember(key, parents[key], Page.model_validate_json(payload.data), len(payload.data))
        return [links[key] for key in keys]

    def _remember(self, key: str, parent: str | None, page: Page, size: int) -> Link:
        link = Link(key, parent, page, size + _OVERHEAD_PER_ENTRY * len(page.entries))
        if link.size <= _CACHE_BYTES:
            with self._lock:
                self._cache[key] = link
        return link
