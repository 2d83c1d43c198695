"""Randomness is addressed, not carried: every stream is named by where it is used."""

import hashlib
import importlib.util
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def derive_seed(*address: object) -> int:
    """Return the 31-bit seed of an address such as (task seed, step, trial). Stored tasks depend on these values."""
    digest = hashlib.blake2b("\0".join(map(str, address)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "big") >> 1


def seed_globals(seed: int, *, devices: bool = True) -> None:
    """Seed the global generators of Python, NumPy and, if it is loaded, torch."""
    _LateTorch.seed = seed
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if devices and torch.cuda.is_available():
            torch.cuda.manual_seed_all(seed)


def seed_torch_on_import() -> None:
    """Make a trial that is the first to import torch find it seeded, as any later trial of the worker would."""
    sys.meta_path.insert(0, _LateTorch())


class _LateTorch:
    seed: int | None = None

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_seed(module: Any) -> None:
                execute(module)
                if self.seed is not None:
                    module.manual_seed(self.seed)

            spec.loader.exec_module = execute_and_seed
        return spec


class PrivateRandomness:
    """Gives foreign code global generators of its own, which nothing else advances and which disturb nothing."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._state: tuple[Any, ...] | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        outer = _capture()
        if self._state is None:
            seed_globals(self._seed, devices=False)
        else:
            _restore(self._state)
        try:
            yield
        finally:
            self._state = _capture()
            _restore(outer)


def _capture() -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    return random.getstate(), np.random.get_state(), torch.get_rng_state() if torch else None


def _restore(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    if state[2] is not None:
        sys.modules["torch"].set_rng_state(state[2])
