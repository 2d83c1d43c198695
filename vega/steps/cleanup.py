"""Keeping a search's use of the disk bounded."""

import os
from collections.abc import Collection
from pathlib import Path

from vega.storage.files import remove
from vega.storage.layout import TaskFolder, weights_name
from vega.trainer.saved_state import STATE_FOLDER

_WEIGHT_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors", ".partial")


def remove_checkpoints(folder: Path) -> None:
    """Remove what only served to continue a trial."""
    for path in [folder / STATE_FOLDER, *folder.glob("checkpoint*.pth")]:
        remove(path)


def clean_search(task: TaskFolder, step: str, chosen: Collection[int]) -> None:
    """Remove checkpoints and weights. The chosen models' weights are in the output, and their other files stay."""
    for trial in chosen:
        remove_checkpoints(task.trial(step, trial))
        remove(task.trial(step, trial) / weights_name(trial))
    spared = {str(task.trial(step, trial)) for trial in chosen}
    for folder, subfolders, files in os.walk(task.workers / step):
        if folder in spared:
            subfolders.clear()
            continue
        for name in (*(name for name in files if name.endswith(_WEIGHT_SUFFIXES)), *({STATE_FOLDER} & set(subfolders))):
            remove(Path(folder, name))
