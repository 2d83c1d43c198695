"""Signing messages with a run's secret, so that nothing from a stranger is ever unpickled.

torch and Horovod can pass Python values between ranks, but they unpickle whatever arrives, and neither asks who its
peers are. So values go through `SignedCollectives` instead.
"""

import hmac
import pickle
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from vega.errors import RunFailed
from vega.trainer.distribution import Collectives, Value

if TYPE_CHECKING:
    from torch import Tensor

_SIGNATURE_BYTES = 32
_LENGTH_BYTES = 8
HEADER_BYTES = _LENGTH_BYTES + 2 * _SIGNATURE_BYTES


class WrongSecret(RunFailed):
    """A peer has sent something that was not signed with this run's secret."""


def derive(secret: bytes, purpose: bytes) -> bytes:
    """Derive a key for one purpose by HMAC-SHA256. It reveals neither the secret nor any other derived key."""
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
        """Sign the next message, and return the header to send before it."""
        self._number += 1
        fields = len(message).to_bytes(_LENGTH_BYTES) + self._signature("message", message)
        return fields + self._signature("header", fields)

    def length_in(self, header: bytes) -> int:
        """Check the header of the next message, and return that message's length."""
        self._number += 1
        self._require(header[-_SIGNATURE_BYTES:], "header", header[:-_SIGNATURE_BYTES])
        return int.from_bytes(header[:_LENGTH_BYTES])

    def checked(self, header: bytes, message: bytes) -> bytes:
        """Verify a message against the header that `length_in` has just accepted. Return it, or raise WrongSecret."""
        self._require(header[_LENGTH_BYTES:-_SIGNATURE_BYTES], "message", message)
        return message

    def _signature(self, part: str, content: bytes) -> bytes:
        return hmac.digest(derive(self._key, f"{part} {self._number}".encode()), content, "sha256")

    def _require(self, signature: bytes, part: str, content: bytes) -> None:
        if not hmac.compare_digest(signature, self._signature(part, content)):
            raise WrongSecret(f"a message from {self._sender} was not signed with this run's secret, and was refused")


class SignedCollectives(Collectives, ABC):
    """Passes Python values between ranks as signed pickles. A subclass moves the bytes, as tensors on the CPU."""

    def __init__(self, rank: int, size: int, secret: bytes) -> None:
        self.rank, self.size = rank, size
        self._own = Signer(secret, f"rank {rank}")
        self._senders = [Signer(secret, f"rank {sender}") for sender in range(size)]

    @abstractmethod
    def _gather_bytes(self, own: "Tensor") -> list["Tensor"]:
        """All-gather: return every rank's tensor. They all have the same length."""

    @abstractmethod
    def _broadcast_bytes(self, tensor: "Tensor") -> None:
        """Overwrite a tensor with rank 0's."""

    def gather(self, value: Value) -> list[Value]:
        message = pickle.dumps(value)
        headers = self._from_all(self._own.header_for(message))
        lengths = [sender.length_in(header) for sender, header in zip(self._senders, headers, strict=True)]
        padded = self._from_all(message.ljust(max(lengths), b"\0"))
        arrived = zip(self._senders, headers, padded, lengths, strict=True)
        return [pickle.loads(sender.checked(header, content[:length])) for sender, header, content, length in arrived]

    def agree(self, value: Value) -> Value:
        message = b"" if self.rank else pickle.dumps(value)
        header = self._from_rank_zero(bytes(HEADER_BYTES) if self.rank else self._own.header_for(message))
        length = self._senders[0].length_in(header)
        message = self._from_rank_zero(message.ljust(length, b"\0"))
        agreed: Value = pickle.loads(self._senders[0].checked(header, message))
        return agreed

    def _from_all(self, content: bytes) -> list[bytes]:
        return [tensor.numpy().tobytes() for tensor in self._gather_bytes(_as_tensor(content))]

    def _from_rank_zero(self, content: bytes) -> bytes:
        tensor = _as_tensor(content)
        self._broadcast_bytes(tensor)
        return tensor.numpy().tobytes()


def _as_tensor(content: bytes) -> "Tensor":
    import torch

    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
