"""Writing the first pipeline for a user's data: choosing the kind of data, and filling in the file."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vega.config.diagnostics import raising
from vega.config.node import Node, Origin
from vega.config.reader import parse, parse_scalar
from vega.datasets.images.listing import images_in
from vega.datasets.plan import plan_data
from vega.datasets.splits import Data, SourceCache
from vega.datasets.tables.click_files import is_click_log
from vega.errors import InputError
from vega.presets import Draft, Setting
from vega.presets.images import draft_for_images
from vega.presets.tables import Options, draft_for_click_log, draft_for_tables, tables_by_split
from vega.storage.files import write_text

_TRIALS = 12
_SEARCH_STEPS, _FINAL_STEPS = 150, 3000  # about so many batches train a trial, and the winner
_FEW_ITEMS = 5000  # of fewer, under 400 validate, and chance decides between two accuracies
_FOLDS, _FOLD_STEPS = 5, 300
_RATE = "{key: trainer.optimizer.params.lr, type: FLOAT_EXP, range: [0.0005, 0.02]}"
_BARE_WORDS = ("Table", "Criteo", "ClassificationDataset", "regression")
_TEMPLATE = """\
# {about}
# `vega estimate` tells how long this takes, and `vega-run --budget 30m` fits it into that time.
general: {{parallel_search: true}}
pipeline: [search, train]

search:    # trials are compared by their validation loss, which chance moves less than it moves accuracy
  pipe_step: {{type: SearchPipeStep}}
  search_algorithm: {{type: AutoSearch, trials: {trials}, objective_keys: loss}}  # without `trials`, it fills a budget
  search_space:
    hyperparameters:
{space}
  dataset:
{dataset}
  model:
    model_desc: {network}
  trainer: {{optimizer: AdamW, lr_scheduler: OneCycleLR, {search_trainer}}}

train:    # the winner again, {how}; only this step sees the test split
  pipe_step: {{type: FullyTrainPipeStep, load_weights: false}}
  dataset: {{ref: search.dataset{final_dataset}}}
  trainer: {{ref: search.trainer, {final_trainer}}}
"""


def write_starter(
    data: Path, file: Path, target: str | None, test: Path | None = None, assignments: Sequence[str] = ()
) -> str:
    """Write a starter pipeline for `data` to `file`, and return a line that says what was found in the data.

    `assignments` are further keys of the dataset, each as `key=value`. Raises InputError if the data cannot be used,
    and then no file is left.
    """
    if os.path.lexists(file):
        raise InputError(f"{file} exists already; name another file with -o")
    if not file.absolute().parent.is_dir():
        raise InputError(f"cannot write {file}: its folder does not exist")
    draft = None
    try:
        options = dict(map(_read_assignment, assignments))
        draft = _draft_for(_existing(data), target, _existing(test) if test else None, options)
        _try_reading(draft)
    except InputError as error:
        raise InputError(_with_advice(error, draft.guessed_target if draft else None)) from error
    try:
        write_text(file, _pipeline_text(draft, file.absolute().parent))
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from error
    return draft.about


def _draft_for(data: Path, target: str | None, test: Path | None, options: Options) -> Draft:
    """Detect whether the data is images, a click log or tables, and draft for it. `test` and `options` override."""
    files = sorted(path for path in data.iterdir() if path.is_file()) if data.is_dir() else [data]
    if data.is_dir() and next(images_in(str(data)), None):
        draft = draft_for_images(data)
    elif any(map(is_click_log, files)):
        draft = draft_for_click_log(data, files)
    else:
        tables = tables_by_split(data, files) if data.is_dir() else {"train": data}
        if test:
            tables.pop("test", None)
        draft = draft_for_tables(tables, target, options)
    settings = {setting.key: setting for setting in draft.dataset}
    if test:
        settings["test"] = Setting("test", {"data_path": test})
    for key, value in options.items():
        if key != "ignore" or key not in settings:  # the survey has joined that list with its own
            settings[key] = Setting(key, value)
    return replace(draft, dataset=list(settings.values()))


def _read_assignment(assignment: str) -> tuple[str, object]:
    """Read `key=value`. Only a list is read as YAML, since values such as `,` and `%d/%m/%Y` are not valid there."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise InputError(f"--set {assignment}: expected KEY=VALUE")
    with raising() as diagnostics:
        value = parse(text, "--set", diagnostics).plain() if text.startswith("[") else parse_scalar(text)
    return key.strip().removeprefix("dataset."), value


def _existing(path: Path) -> Path:
    if not (path := path.expanduser().absolute()).exists():
        raise InputError(f"{path} does not exist")
    return path


def _try_reading(draft: Draft) -> None:
    """Read the data as the run will, so that no pipeline is written that cannot run."""
    section = {setting.key: _with_paths_as_text(setting.value, None) for setting in draft.dataset}
    with raising() as diagnostics:
        plan = plan_data(Node.of(section, Origin()), diagnostics)
    assert plan is not None
    if draft.is_quick_to_read:
        data = Data(plan, SourceCache())
        sources = [split.parts[0].source for split in (data.train, data.val, data.test)]
        if sources[0].objections:
            raise sources[0].objections[0]


def _with_advice(error: InputError, guessed_target: str | None) -> str:
    lines = [str(error).removeprefix("error: ")]
    if guessed_target:
        lines.append(f"The column to predict was guessed to be {guessed_target!a}; --target names another.")
    return "\n".join([*lines, "Nothing was written. A key of the data set is given as --set KEY=VALUE."])


def _pipeline_text(draft: Draft, home: Path) -> str:
    batches = max(1, draft.items // draft.batch_size)
    epochs = min(max(_SEARCH_STEPS // batches, 3), 20)
    final_epochs = min(max(_FINAL_STEPS // batches, draft.least_final_epochs), 60)
    dataset, given = list(draft.dataset), {setting.key for setting in draft.dataset}
    search_trainer = f"epochs: {epochs}" + (f", max_train_steps: {_SEARCH_STEPS}" if batches > _SEARCH_STEPS else "")
    how, final_dataset, final_trainer = "for longer", "", f"epochs: {final_epochs}"
    is_small = draft.items < _FEW_ITEMS and not given & {"val", "train_portion", "folds"}
    if is_small and draft.when_small == "folds":
        # Such a table is soon overfitted, so the winner trains for just as long as it did when it won.
        epochs = min(max(_FOLD_STEPS // batches, 5), 30)
        dataset.append(Setting("folds", _FOLDS, "with so few rows, each of them validates once"))
        search_trainer = f"epochs: {epochs}, valid_interval: {epochs}"
        how, final_dataset, final_trainer = "on all the rows of the folds", ", folds: 1", "refit: true"
    elif is_small and draft.when_small == "refit":
        how, final_trainer = "for longer and on the validation images too", f"{final_trainer}, refit: true"
    elif draft.keeps_epoch_by_loss:
        final_trainer += ", perfs_cmp_key: loss"
    return _TEMPLATE.format(
        about=draft.about,
        trials=_TRIALS,
        space="\n".join(f"      - {entry}" for entry in [*draft.space, _RATE]),
        dataset="\n".join(_line(setting, home) for setting in dataset),
        network=draft.network,
        search_trainer=search_trainer,
        how=how,
        final_dataset=final_dataset,
        final_trainer=final_trainer,
    )


def _line(setting: Setting, home: Path) -> str:
    value = _with_paths_as_text(setting.value, home)
    is_printable = json.dumps(value, ensure_ascii=False).isprintable()
    text = value if value in _BARE_WORDS else json.dumps(value, ensure_ascii=not is_printable)
    return f"    {setting.key}: {text}" + (f"    # {setting.comment}" if setting.comment else "")


def _with_paths_as_text(value: object, home: Path | None) -> object:
    """Turn paths into text. One below the pipeline's folder `home` is relative, so that the two can move together."""
    if isinstance(value, dict):
        return {key: _with_paths_as_text(member, home) for key, member in value.items()}
    if isinstance(value, Path):
        return f"./{value.relative_to(home)}" if home and value.is_relative_to(home) else str(value)
    return value
