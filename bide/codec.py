"""Encrypt what bide puts in Temporal and in the store. Needs the extra `crypto`."""

import base64
import hmac
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec

from bide.core.errors import ConfigurationError
from bide.core.unreadable import UndecryptableError

__all__ = ["AESGCMCodec"]

_ENCODING = b"binary/encrypted"
_KEY_ID = "encryption-key-id"
# Fingerprints of all of the writer's keys, first the one that it used.
_RING = "encryption-keys"
_KEY_BYTES = 32
_NONCE_BYTES = 12


class AESGCMCodec(PayloadCodec):
    """AES-256-GCM, for `Engine(codec=)`. It writes with the current key, and reads with any.

    Args:
        keys: One key, or keys by id. A key is 32 random bytes: raw, in base64 or in hex.
        current: The id of the key to write with, if there are several.
    """

    def __init__(self, keys: str | bytes | Mapping[str, str | bytes], *, current: str | None = None) -> None:
        try:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        except ImportError:
            raise ConfigurationError(
                "AESGCMCodec needs cryptography. Install bide with its extra, bide[crypto]."
            ) from None
        given = keys if isinstance(keys, Mapping) else {"default": keys}
        secrets = {_checked_id(id): _checked_key(id, key) for id, key in given.items()}
        if not secrets:
            raise ConfigurationError("AESGCMCodec was given no key. Make one with: openssl rand -base64 32")
        self._current = next(iter(secrets)) if current is None and len(secrets) == 1 else str(current).strip()
        if self._current not in secrets:
            raise ConfigurationError(f"AESGCMCodec needs current=, the id of the key to write with: {_list(secrets)}.")
        self._ids = sorted(secrets, key=lambda id: id != self._current)
        self._ciphers = {_fingerprint(secrets[id]): AESGCM(secrets[id]) for id in self._ids}
        self._metadata = {"encoding": _ENCODING, _KEY_ID: self._current.encode(), _RING: b",".join(self._ciphers)}

    def __repr__(self) -> str:
        return f"AESGCMCodec(keys={self._ids}, current={self._current!r})"

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [self._encrypt(each) for each in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        """What is not encrypted passes through: a plain client's signal, or a run from before there was a codec."""
        return [self._decrypt(each) if each.metadata.get("encoding") == _ENCODING else each for each in payloads]

    def _encrypt(self, payload: Payload) -> Payload:
        nonce, cipher = os.urandom(_NONCE_BYTES), next(iter(self._ciphers.values()))
        return Payload(metadata=self._metadata, data=nonce + cipher.encrypt(nonce, payload.SerializeToString(), None))

    def _decrypt(self, payload: Payload) -> Payload:
        from cryptography.exceptions import InvalidTag

        id = payload.metadata.get(_KEY_ID, b"")[:64].decode(errors="replace")
        used, *others = payload.metadata.get(_RING, b"").split(b",")
        if used in self._ciphers:
            nonce, sealed = payload.data[:_NONCE_BYTES], payload.data[_NONCE_BYTES:]
            try:
                return Payload.FromString(self._ciphers[used].decrypt(nonce, sealed, None))
            except (InvalidTag, ValueError):
                raise UndecryptableError(f"A value encrypted with key {id!r} was changed or cut short.") from None
        problem = "is not the key that this codec has under that id" if id in self._ids else "this codec lacks"
        # A writer that shares a key with us is only further along in a rotation, so its key is worth waiting for.
        error = ConfigurationError if self._ciphers.keys() & others else UndecryptableError
        raise error(
            f"A value is encrypted with key {id!r}, which {problem}. Add that key to the AESGCMCodec, "
            f"which has {_list(self._ids)}."
        )


def _checked_id(id: object) -> str:
    text = str(id).strip()
    # Shorter than any key as text, since an id is recorded in the clear and the two are easily swapped.
    if not 0 < len(text) <= 40 or not text.isprintable() or isinstance(id, bytes):
        raise ConfigurationError('AESGCMCodec takes {"id": key}, where an id is 1 to 40 printable characters.')
    return text


def _checked_key(id: object, key: object) -> bytes:
    if isinstance(key, bytes | bytearray):
        if len(key) == _KEY_BYTES:
            return bytes(key)
        key = key.decode(errors="replace")
    text = re.sub(r"[\s\ufeff'\"=]", "", key) if isinstance(key, str) else ""
    with suppress(ValueError):
        is_hex = len(text) == 2 * _KEY_BYTES
        standard = text.replace("-", "+").replace("_", "/")
        raw = bytes.fromhex(text) if is_hex else base64.b64decode(f"{standard}=", validate=True)
        if len(raw) == _KEY_BYTES:
            return raw
    raise ConfigurationError(
        f"Key {id!r} of the AESGCMCodec is {'not 32 bytes, raw or in base64 or hex' if key else 'empty or unset'}. "
        "Make one with: openssl rand -base64 32"
    )


def _fingerprint(key: bytes) -> bytes:
    return hmac.new(key, b"bide key fingerprint", "sha256").hexdigest()[:12].encode()


def _list(ids: Mapping[str, bytes] | Sequence[str]) -> str:
    return ", ".join(map(repr, ids))
