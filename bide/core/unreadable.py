"""Let a payload that cannot be decrypted or fetched reach its reader, who knows whether to ignore it or to fail."""

from collections.abc import Sequence
from typing import Any, Self

from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.converter import PayloadCodec, SerializationContext, WithSerializationContext

from bide.core.errors import ConfigurationError

_UNREADABLE = b"bide/unreadable"
ANOTHER_STORE = (
    "This run's large values are in another store than this engine's. Give all workers and clients the same store= or "
    "BIDE_STORE."
)
_NO_CODEC = (
    "This run is encrypted, and this engine has no codec. Pass the codec= (on the command line, --codec) that the "
    "other engines use."
)


class UndecryptableError(ConfigurationError):
    """The payload is damaged or a stranger's, so waiting would not help."""


class Tolerant(PayloadCodec, WithSerializationContext):
    """A codec's error fails the whole workflow task, again and again. One stray signal must not do that.

    Any other error still does: a codec whose key service is down must not lose an answer.
    """

    def __init__(self, codec: PayloadCodec) -> None:
        self._codec = codec

    def with_context(self, context: SerializationContext) -> Self:
        codec = self._codec
        return type(self)(codec.with_context(context)) if isinstance(codec, WithSerializationContext) else self

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await self._codec.encode(payloads)

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        try:
            return await self._codec.decode(payloads)
        except UndecryptableError as error:
            if len(payloads) == 1:
                return [Payload(metadata={"encoding": _UNREADABLE}, data=str(error).encode())]
        return [decoded for each in payloads for decoded in await self.decode([each])]


def in_another_store(identity: str) -> Payload:
    return Payload(metadata={"encoding": _UNREADABLE, "store": identity.encode()}, data=ANOTHER_STORE.encode())


def store_of(value: Any) -> str | None:
    """The store that a raw value is in, if that is why it could not be read."""
    metadata = value.payload.metadata if isinstance(value, RawValue) else {}
    return metadata["store"].decode(errors="replace") if "store" in metadata else None


def why_unreadable(value: Any) -> ConfigurationError | None:
    """The error for a payload or a raw value that is still encrypted, or elsewhere. For anything else, None."""
    payload = value.payload if isinstance(value, RawValue) else value
    encoding = payload.metadata.get("encoding", b"") if isinstance(payload, Payload) else b""
    if encoding == _UNREADABLE:
        return ConfigurationError(payload.data.decode(errors="replace"))
    return ConfigurationError(_NO_CODEC) if b"encrypted" in encoding else None
