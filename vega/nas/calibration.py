"""Fitting a network's running statistics to weights that were not trained in it."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from vega.datasets.loaders import make_loader
from vega.networks.assembly import call
from vega.networks.rounding import InputRounding
from vega.networks.weights import is_frozen_norm
from vega.trainer.torch.batches import split_batch

_ITEMS = 512


def calibration_batches(trainer: Any, count: int | None = None) -> list[Any]:
    """Return training batches that are the same for every trial."""
    loader = make_loader(trainer._data.train, training=True, seed=0, device=trainer.device)
    count = count or -(-_ITEMS // loader.batch_size)
    return [trainer.make_batch(batch) for batch in itertools.islice(loader, count)]


def calibrate(module: nn.Module, batches: Iterable[Any]) -> None:
    """Dropout stays off, as it will be when the statistics are used."""
    norms = {part: part.momentum for part in module.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)}
    module.eval()
    for part in module.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm | InputRounding) and not is_frozen_norm(part):
            part.train().reset_running_stats()
    for norm in norms:
        norm.momentum = None  # a plain mean
    with torch.no_grad():
        for batch in batches:
            call(module, split_batch(batch)[0])
    for norm, momentum in norms.items():
        norm.momentum = momentum
    module.eval()
