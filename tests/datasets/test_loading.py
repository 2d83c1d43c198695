"""Batches on their way to a device, and through a loader's worker processes."""

import subprocess
import sys
import textwrap
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from helpers import open_data
from torch.utils.data import TensorDataset

import vega
from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.datasets import loaders
from vega.datasets.loaders import make_loader
from vega.datasets.tensors import to_device
from vega.registry.builtins import POLICY_OPERATIONS
from vega.trainer.replay import read_policy

META = torch.device("meta")  # its tensors have no values, so whatever waits for one fails


def test_a_named_tuple_is_moved_and_stays_one():
    pair = to_device(namedtuple("Pair", ["image", "label"])(torch.zeros(2), {"id": torch.zeros(2)}), META)
    assert pair.image.device == pair.label["id"].device == META


def test_a_copy_to_the_host_is_waited_for():
    class Noting(torch.Tensor):
        def to(self, *arguments, non_blocking=False):
            return non_blocking

    assert to_device(torch.zeros(1).as_subclass(Noting), torch.device("cpu")) is False


def test_tensors_that_numpy_cannot_read_make_a_data_set():
    """So it is with tensors on a GPU, and with those that track gradients, which is the case that any machine has."""
    targets = torch.arange(40.0, requires_grad=True) * 2
    vega.ClassFactory.register_cls(lambda: TensorDataset(targets[:, None] + 1, targets), "dataset", "Own")
    inputs, found = make_loader(open_data({"type": "Own"}).train, training=False).sample()
    assert torch.equal(inputs[:, 0], found + 1)


def test_no_transform_waits_for_the_device_or_makes_its_constants_again(monkeypatch):
    images, masks = torch.zeros(20, 3, 8, 8, dtype=torch.uint8), torch.zeros(20, 8, 8, dtype=torch.long)
    vega.ClassFactory.register_cls(lambda: TensorDataset(images, masks), "dataset", "Own")
    transforms = [
        {"type": "RandomAffine", "translate": [0.1, 0.1]},
        {"type": "ColorJitter", "contrast": 0.2, "hue": 0.1},
        "ToTensor",
        "Invert",
        {"type": "Normalize", "mean": [0.1, 0.2, 0.3], "std": 0.5},
    ]
    loader = make_loader(open_data({"type": "Own", "transforms": transforms}).train, training=True, device=META)
    with raising() as diagnostics:
        loader.augment_first(read_policy(Node.of({name: {} for name in POLICY_OPERATIONS}), diagnostics))
    assert all(part.is_meta for batch in loader for part in batch)
    made = []
    for owner, name in ((torch, "tensor"), (torch.Tensor, "new_tensor")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, _make=original, **k: made.append(_make(*a, **k)) or made[-1])
    assert len(list(loader)) == 1
    assert not any(tensor.is_meta for tensor in made)


@pytest.mark.slow
def test_a_scripts_own_data_set_loads_in_processes_that_are_not_forked():
    script = """
        import multiprocessing, os
        from typing import NamedTuple
        import torch, vega

        class Pair(NamedTuple):
            inputs: torch.Tensor
            label: int

        @vega.ClassFactory.register(vega.ClassType.DATASET)
        class Own(torch.utils.data.Dataset):
            def __init__(self):
                multiprocessing.set_start_method("spawn", force=True)

            def __len__(self):
                return 20

            def __getitem__(self, index):
                if torch.utils.data.get_worker_info():
                    open("loaded elsewhere", "w").close()
                return Pair(torch.full((3,), index % 2.0), index % 2)

        if __name__ == "__main__":
            step = {
                "pipe_step": {"type": "TrainPipeStep"},
                "dataset": {"type": "Own", "train": {"num_workers": 1}},
                "model": {"model_desc": {"type": "MLP"}},
            }
            vega.run({"pipeline": ["train"], "train": step})
    """
    Path("script.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert Path("loaded elsewhere").exists()


def test_threads_that_read_ahead_start_no_openmp_threads_and_leave_training_its_own():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        counts = list(loaders._read_ahead(lambda rows: torch.get_num_threads(), iter([torch.zeros(1)] * 6), threads=2))
        assert (counts, torch.get_num_threads()) == ([1] * 6, 2)
    finally:
        torch.set_num_threads(before)
