"""The driver's work in trials' folders: writing result files, cloning checkpoints, and deleting unneeded weights."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from vega.report.models import Model
from vega.report.records import Status, TrialRecord
from vega.report.views import has_model_files, write_model_files
from vega.storage.files import remove, sync
from vega.storage.layout import TaskFolder, weights_name
from vega.trainer.checkpoint import CHECKPOINT_NAME
from vega.trainer.function import STATE_FOLDER
from vega.trainer.job import StepSetup

_WEIGHT_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors", ".partial")


class TrialFolders:
    """Writes, clones and cleans the working folders of a step's trials. It does nothing in a search without files."""

    def __init__(self, setup: StepSetup, keep_checkpoints: bool) -> None:
        self._task, self._step = setup.folder, setup.name
        self._keep = keep_checkpoints or setup.keeps_files

    def settle(self, trial: TrialRecord) -> None:
        """Write the JSON result files of a trial that has ended for good, and delete checkpoints that are not kept."""
        if self._task and trial.status in (Status.FINISHED, Status.STOPPED, Status.FAILED):
            folder = self._task.trial(self._step, trial.id)
            if trial.epochs and not self._keep:
                _remove_checkpoints(folder)
            write_model_files(folder, Model.of(trial, None))

    def repair(self, trial: TrialRecord) -> None:
        """On a resume, write an ended trial's result files if the earlier driver died before it could."""
        if self._task and not has_model_files(self._task.trial(self._step, trial.id), trial.id):
            self.settle(trial)

    def clear(self, trial: int) -> None:
        """Remove a trial's folder, so that the trial starts from nothing."""
        if self._task:
            remove(self._task.trial(self._step, trial))

    def clone(self, donor: int, trial: int) -> None:
        """Copy `donor`'s checkpoint to `trial`, for population-based training. Call it before recording the request."""
        if self._task:
            self.clear(trial)
            source, target = (self._task.trial(self._step, number) for number in (donor, trial))
            target.mkdir(parents=True)
            if (source / CHECKPOINT_NAME).exists():
                shutil.copy(source / CHECKPOINT_NAME, target)
            if (source / STATE_FOLDER).exists():
                shutil.copytree(source / STATE_FOLDER, target / STATE_FOLDER, symlinks=True)
            for path in [*(path for path in target.rglob("*") if not path.is_symlink()), target]:
                sync(path)


def _remove_checkpoints(folder: Path) -> None:
    """Remove a trial's checkpoints and saved state, which serve only to continue it."""
    for path in [folder / STATE_FOLDER, *folder.glob("checkpoint*.pth")]:
        remove(path)


def clean_search(task: TaskFolder, step: str, chosen: Collection[int], kept: Collection[int] = ()) -> None:
    """Free disk space after a search by deleting its trials' checkpoints, and their weights unless `kept`."""
    for trial in chosen:
        _remove_checkpoints(task.trial(step, trial))
        if trial not in kept:  # the step's output has a copy
            remove(task.trial(step, trial) / weights_name(trial))
    spared = {str(task.trial(step, trial)) for trial in (*chosen, *kept)}
    for folder, subfolders, files in os.walk(task.workers / step):
        if folder in spared:
            subfolders.clear()
            continue
        for name in (*(name for name in files if name.endswith(_WEIGHT_SUFFIXES)), *({STATE_FOLDER} & set(subfolders))):
            remove(Path(folder, name))
