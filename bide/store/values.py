"""Send payloads that are too large for Temporal to the store, and leave a reference in their place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverterWithEncodedAttributes,
    ExternalStorage,
    PayloadCodec,
    StorageDriver,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
    StorageDriverWorkflowInfo,
)

from bide.core.payloads import JsonConverter, UntracedFailures
from bide.core.unreadable import Tolerant, in_another_store
from bide.store.access import Access
from bide.store.sql import Store

# At the SDK's 256 KiB, a few dozen middling values in one workflow task break the server's 4 MB limit.
OFFLOAD_BYTES = 32 * 1024


_owner: ContextVar[str | None] = ContextVar("owner", default=None)


@contextmanager
def owned_by(run_id: str | None) -> Iterator[None]:
    """Name the run that values are stored for, where the SDK does not. Prune goes by it."""
    token = _owner.set(run_id)
    try:
        yield
    finally:
        _owner.reset(token)


class _Driver(StorageDriver):
    def __init__(self, access: Access) -> None:
        self.access = access

    def name(self) -> str:
        return "bide"

    async def store(self, context: StorageDriverStoreContext, payloads: Sequence[Payload]) -> list[StorageDriverClaim]:
        owner = context.target.id if isinstance(context.target, StorageDriverWorkflowInfo) else _owner.get()
        values = [payload.SerializeToString(deterministic=True) for payload in payloads]
        keys = await self.access(lambda store: store.put(values, run_id=owner or ""))
        identity = await self.access(Store.identity)
        return [StorageDriverClaim({"key": key, "store": identity}) for key in keys]

    async def retrieve(
        self, context: StorageDriverRetrieveContext, claims: Sequence[StorageDriverClaim]
    ) -> list[Payload]:
        identity = await self.access(Store.identity)
        homes = [claim.claim_data.get("store", "") for claim in claims]
        keys = [claim.claim_data["key"] for claim, home in zip(claims, homes, strict=True) if home == identity]
        values = iter(await self.access(lambda store: store.get(keys)))
        return [Payload.FromString(next(values)) if home == identity else in_another_store(home) for home in homes]


async def store_identity(converter: DataConverter) -> str | None:
    """Of the store that a converter writes to, if it has one."""
    for driver in converter.external_storage.drivers if converter.external_storage else ():
        if isinstance(driver, _Driver) and driver.access.store:
            return await driver.access(Store.identity)
    return None


def with_store(converter: DataConverter, access: Access, codec: PayloadCodec | None) -> DataConverter:
    """A converter that also reads and writes large values, and encrypts if given a codec."""
    converter = replace(
        converter, external_storage=ExternalStorage([_Driver(access)], payload_size_threshold=OFFLOAD_BYTES)
    )
    if codec is None:
        return converter
    return replace(converter, payload_codec=codec, failure_converter_class=DefaultFailureConverterWithEncodedAttributes)


def data_converter(access: Access, codec: PayloadCodec | None) -> DataConverter:
    return with_store(
        DataConverter(payload_converter_class=JsonConverter, failure_converter_class=UntracedFailures),
        access,
        Tolerant(codec) if codec else None,
    )
