"""Passing Python values between ranks as signed pickles.

torch and Horovod have calls for this, but those unpickle whatever arrives, and neither engine asks who its peers are.
"""

import pickle
from abc import ABC, abstractmethod
from typing import Any

from vega.trainer.collectives import Collectives, Value
from vega.workers.ranks.signing import HEADER_BYTES, Signer


class SignedCollectives(Collectives, ABC):
    """An engine supplies two ways to move bytes, as tensors on the CPU. All ranks must have the same secret."""

    def __init__(self, rank: int, size: int, secret: bytes) -> None:
        self.rank, self.size = rank, size
        self._own = Signer(secret, f"rank {rank}")
        self._senders = [Signer(secret, f"rank {sender}") for sender in range(size)]

    @abstractmethod
    def _gather_bytes(self, own: Any) -> list[Any]:
        """Return every rank's tensor. They all have the same length."""

    @abstractmethod
    def _broadcast_bytes(self, tensor: Any) -> None:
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
        self._broadcast_bytes(tensor := _as_tensor(content))
        arrived: bytes = tensor.numpy().tobytes()
        return arrived


def _as_tensor(content: bytes) -> Any:
    import torch

    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
