"""Seeding. Seeds are hashed from the step and trial that use them, so a resume needs no stored generator state."""

import hashlib
import importlib.util
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np


def derive_seed(*address: object) -> int:
    """Hash values such as (task seed, step, trial) into a 31-bit seed. Stored tasks depend on the exact hash."""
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
        if devices and torch.backends.mps.is_available():
            torch.mps.manual_seed(seed)


def seed_torch_on_import() -> None:
    """Seed torch as soon as it is imported, so that a worker's first trial is as reproducible as its later ones."""
    sys.meta_path.insert(0, _LateTorch())


class _LateTorch:
    """An import hook that seeds torch's generator as soon as torch has been imported."""

    seed: int | None = None

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                execute(module)
                if self.seed is not None:
                    module.manual_seed(self.seed)

            spec.loader.exec_module = execute_and_seed
        return spec  # type: ignore[no-any-return]


class PrivateRandomness:
    """Isolates the global random generators (Python, NumPy, torch) for code such as a plug-in, with their own seed."""

    def __init__(self, seed: int) -> None:
        self._restore_own: Callable[[], None] = lambda: seed_globals(seed, devices=False)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Swap the private generators in for the length of a `with` block. They go on where the last block ended."""
        restore_outer = _capture()
        self._restore_own()
        try:
            yield
        finally:
            self._restore_own = _capture()
            restore_outer()


def _capture() -> Callable[[], None]:
    """Return a function that puts the global generators back into their present state."""
    torch = sys.modules.get("torch")
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(), torch.get_rng_state() if torch else None

    def restore() -> None:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        if torch:
            torch.set_rng_state(of_torch)

    return restore
