"""Writing a trained cell in MindSpore's own formats."""

import tempfile
from pathlib import Path
from typing import Any

import mindspore as ms

from vega.errors import TrialFailed
from vega.networks.mindspore.exchange import CellWeights
from vega.storage.files import copy_file
from vega.trainer.mindspore.settings import ExportFormat


def export(cell: Any, weights: CellWeights, inputs: Any, kind: ExportFormat, target: Path) -> None:
    """`inputs` is a batch. The MindIR graph takes one of any size."""
    # MindSpore refuses a path with a space in it, and writes nothing atomically.
    with tempfile.TemporaryDirectory(prefix="vega-") as scratch:
        path = Path(scratch, f"model.{kind}")
        if kind == "ckpt":
            weights.save_checkpoint(path)
        elif isinstance(inputs, ms.Tensor):
            any_batch = ms.Tensor(shape=[None, *inputs.shape[1:]], dtype=inputs.dtype)
            ms.export(cell.set_train(False), any_batch, file_name=str(path.with_suffix("")), file_format="MINDIR")
        else:
            raise TrialFailed("export to MindIR needs a network whose input is one tensor")
        if not path.is_file():
            raise TrialFailed("the model is too large for one MindIR file; export it as ckpt")
        copy_file(path, target)
