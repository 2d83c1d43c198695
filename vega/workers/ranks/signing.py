"""Signing messages with a secret, so that nothing from a stranger is ever decoded."""

import hmac

from vega.errors import RunFailed

_SIGNATURE_BYTES = 32
_LENGTH_BYTES = 8
HEADER_BYTES = _LENGTH_BYTES + 2 * _SIGNATURE_BYTES


class WrongSecret(RunFailed):
    """A peer has sent something that was not signed with this run's secret."""


def derive(secret: bytes, purpose: bytes) -> bytes:
    """Return a key for one purpose, from which neither the secret nor any other key can be found."""
    return hmac.digest(secret, purpose, "sha256")


class Signer:
    """Signs, or checks, the messages of one sender in the order in which they are sent.

    Each message has a header of fixed size, which gives its length and its signature. The header has a signature too,
    so that a stranger cannot make us set memory aside. Signatures cover the sender's name and the message's number, so
    a recorded message is refused when it is sent again or in another's name.
    """

    def __init__(self, secret: bytes, sender: str) -> None:
        self._key, self._sender, self._number = derive(secret, sender.encode()), sender, 0

    def header_for(self, message: bytes) -> bytes:
        """Return the header of the next message."""
        self._number += 1
        fields = len(message).to_bytes(_LENGTH_BYTES) + self._signature("message", message)
        return fields + self._signature("header", fields)

    def length_in(self, header: bytes) -> int:
        """Check the header of the next message, and return that message's length."""
        self._number += 1
        self._require(header[-_SIGNATURE_BYTES:], "header", header[:-_SIGNATURE_BYTES])
        return int.from_bytes(header[:_LENGTH_BYTES])

    def checked(self, header: bytes, message: bytes) -> bytes:
        """Return the message that belongs to the header which `length_in` has just accepted."""
        self._require(header[_LENGTH_BYTES:-_SIGNATURE_BYTES], "message", message)
        return message

    def _signature(self, part: str, content: bytes) -> bytes:
        return hmac.digest(derive(self._key, f"{part} {self._number}".encode()), content, "sha256")

    def _require(self, signature: bytes, part: str, content: bytes) -> None:
        if not hmac.compare_digest(signature, self._signature(part, content)):
            raise WrongSecret(f"a message from {self._sender} was not signed with this run's secret, and was refused")
