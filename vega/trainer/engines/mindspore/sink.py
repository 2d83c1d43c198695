"""`dataset_sink_mode`: batches go through MindSpore's data pipeline, which runs ahead of the training."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import mindspore as ms

from vega.datasets.loaders import Loader
from vega.errors import TrialFailed
from vega.networks.mindspore.exchange import as_array


class _Epochs:
    """The batches of several epochs in a row. MindSpore starts it more than once, to learn their shapes."""

    def __init__(self, loader: Loader, epochs: range, batches: int) -> None:
        self._loader, self._epochs, self._batches = loader, epochs, batches

    def __len__(self) -> int:
        return len(self._epochs) * self._batches

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        loader = copy.copy(self._loader)
        for epoch in self._epochs:
            loader.set_epoch(epoch)
            for batch in itertools.islice(loader, self._batches):
                yield tuple(map(as_array, batch))

    def __deepcopy__(self, memo: Any) -> "_Epochs":
        return self  # or the data would be copied


class SunkLoader:
    """On Ascend the pipeline ends in a queue on the device. The CPU has none, so there it ends on the host."""

    def __init__(self, loader: Any, batches: int, epochs: int, device: str) -> None:
        if not (isinstance(loader, Loader) and isinstance(sample := loader.sample(), list | tuple)):
            raise TrialFailed("dataset_sink_mode needs the trainer's own loader, and items that are tuples of tensors")
        self._loader, self._batches, self._epochs, self._device = loader, batches, epochs, device
        self._columns = [f"column{number}" for number in range(len(sample))]
        self._fetch: Callable[[], Any] | None = None
        self._dataset: Any = None
        self._first = 0
        self.batch_size = loader.batch_size

    def set_epoch(self, epoch: int) -> None:
        self._first = epoch  # it counts only until the pipeline runs

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        self._fetch = self._fetch or self._start()
        return (tuple(self._fetch()) for _ in range(self._batches))

    def _start(self) -> Callable[[], Any]:
        source = _Epochs(self._loader, range(self._first, self._epochs), self._batches)
        self._dataset = ms.dataset.GeneratorDataset(source, self._columns, shuffle=False, python_multiprocessing=False)
        if self._device == "CPU":
            self._iterator = self._dataset.create_tuple_iterator(num_epochs=1)
            return lambda: next(self._iterator)
        fetch: Callable[[], Any] = ms.data_sink(_as_they_are, self._dataset)
        return fetch

    def close(self) -> None:
        if transfer := getattr(self._dataset, "__transfer_dataset__", None):
            transfer.stop_send()
            transfer.release()
        elif self._dataset is not None:
            self._iterator.stop()


def _as_they_are(*columns: Any) -> Any:
    return columns
