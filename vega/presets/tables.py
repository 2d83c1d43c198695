"""The pipeline for a table: a portfolio of models on folds, an ensemble of them, and one file from raw columns.

A table that lists images gets the pipeline for images instead, and a click log its own.
"""

import math
from dataclasses import replace
from pathlib import Path

from vega.config.binding import bind
from vega.config.diagnostics import raising
from vega.config.node import Node, Origin
from vega.datasets.images.table_listing import TableColumns, list_table, problem_of
from vega.datasets.images.table_paths import ImageFinder
from vega.datasets.tables.click_files import is_click_log
from vega.datasets.tables.columns import Columns
from vega.datasets.tables.sheet import Sheet
from vega.errors import InputError
from vega.presets import Draft, Request, Section
from vega.presets.clicks import draft_for_click_log
from vega.presets.images import draft_for_images
from vega.presets.metrics import chosen_metric, trainer_metrics
from vega.presets.survey import has_column, read_columns, survey, tables_by_split
from vega.presets.table_columns import ColumnPlan, plan_columns, vocabulary_for
from vega.presets.table_limits import model_limits
from vega.problems.choice import stated_problem
from vega.search.portfolio import TABLE_LEARNERS

_COLUMN_KEYS = ("ignore", "categorical", "text", "split_dates")
_USUAL_METRICS = {"class": ("log_loss", "accuracy"), "quantity": ("rmse", "mae", "r2score"), "labels": ("mean_ap",)}
_FEW_ROWS, _LARGE_CELLS, _MOST_HELD_OUT, _MANY_CLASSES = 3000, 15_000_000, 50_000, 12
_CELLS_A_SECOND, _AMPLE_SECONDS = 6000, 80  # on one core; a table with more cells gets one holdout in place of folds
_MOST_CATEGORIES, _BYTES_A_CATEGORY = 20_000, 250  # under a limit, so that their names take a small part of the file
_CORE_SECONDS_A_ROOT_OF_ROWS, _TRANSFORMER_SECONDS = 1.2, 300
_EXPORT = {"pipe_step": {"type": "ExportPipeStep", "end_to_end": True}}
_GIVEAWAY_ADVICE = "unless it is known at the time of a prediction, list it under `ignore`"
_COMMENTS = {
    "search": "fits a portfolio of models, and then variations of the best until the budget is used",
    "search.search_algorithm.max_bytes": "what general.limits leave for a model, beside the preprocessing",
    "search.search_algorithm.max_parameters": "what general.limits leave for a model",
    "search.dataset.folds": "each model is fitted so many times, and each row validates once",
    "search.dataset.train_portion": "the rest validates",
    "search.dataset.test_portion": "no rows are set aside, so the figure is from validation; --test names a test set",
    "search.trainer.metric": "the ensemble is made for the first",
    "ensemble": "blends the best models within the limits, and calibrates the result",
    "ensemble.pipe_step.refit": "so that the latest rows train too",
    "export": "one ONNX file from raw columns to answers",
}


def draft_for_files(request: Request) -> Draft:
    """Draft the steps for a table, a folder of tables or a click log."""
    data = request.data
    files = sorted(path for path in data.iterdir() if path.is_file()) if data.is_dir() else [data]
    if any(map(is_click_log, files)):
        return draft_for_click_log(request, files)
    tables = tables_by_split(data, files) if data.is_dir() else {"train": data}
    if request.test:
        tables.pop("test", None)
    keys = dict(request.dataset_keys)
    if named := keys.pop("target", None):
        targets = request.targets or [str(name) for name in (named if isinstance(named, list) else [named])]
        request = replace(request, targets=targets, dataset_keys=keys)
    columns = read_columns(tables["train"], next(iter(request.targets), None), keys)
    if image := _image_column(request, tables["train"], columns.sheet):
        draft = _draft_for_image_table(request, tables, columns, image)
    else:
        draft = _draft_for_tables(request, tables, columns)
    if request.targets:
        return draft
    comments = draft.comments | {"search.dataset.target": "a guess; change it if it is wrong"}
    return replace(draft, comments=comments, guessed_target=draft.steps["search"]["dataset"]["target"])


def _image_column(request: Request, table: Path, sheet: Sheet) -> str | None:
    keys = request.dataset_keys
    if "image" in keys:
        return sheet.find(str(keys["image"]), "image")
    root = Path(str(keys["image_root"])).expanduser().absolute() if "image_root" in keys else None
    others = sheet.find_all(request.targets, "--target") + sheet.find_all(keys.get("ignore"), "ignore")
    return ImageFinder(sheet, table, root).column(others)


def _other_splits(tables: dict[str, Path], target: str, given: Section) -> tuple[Section, str]:
    """Return the sections for the tables beside the training one, and sentences that say what becomes of each."""
    sections, about = {}, ""
    for split in (split for split in tables if split != "train"):
        if has_column(tables[split], target, given):
            sections[split] = {"data_path": tables[split]}
            about += f" {tables[split].name!a} is the {split} split."
        else:  # as in a competition, where it is there to be predicted
            about += f" {tables[split].name!a} lacks that column, so it is not used."
    return sections, about


def _draft_for_image_table(request: Request, tables: dict[str, Path], columns: Columns, image: str) -> Draft:
    if root := request.dataset_keys.get("image_root", request.image_root):
        absolute = Path(str(root)).expanduser().absolute()
        request = replace(request, dataset_keys={**request.dataset_keys, "image_root": absolute})
    table, given = tables["train"], request.given_keys("group")
    targets = list(request.targets)
    if not targets:
        targets = [survey(table, None, {"ignore": [image], "group_by": request.group}, columns).target]
    dataset: Section = {"type": "ImageTable", "data_path": table, "image": image}
    dataset["target"] = targets if len(targets) > 1 else targets[0]
    with raising() as diagnostics:
        section = Node.of(dataset | given)
        keys = TableColumns(**bind(TableColumns, section, diagnostics, elsewhere=section.entries))
        dataset["problem"] = given.get("problem") or problem_of(table, keys).lower()
        problem = stated_problem(Node.of(dataset["problem"], Origin("--problem")), Node(), diagnostics)
    assert problem is not None
    listing = list_table(table, keys, problem.target)
    splits, about = _other_splits(tables, targets[0], given)
    draft = draft_for_images(request, listing, dataset | splits, problem.target, set(splits))
    return replace(draft, about=draft.about + about)


def _draft_for_tables(request: Request, tables: dict[str, Path], columns: Columns) -> Draft:
    given, sheet = request.given_keys("group_by"), columns.sheet
    first, further = next(iter(request.targets), None), request.targets[1:]
    found = survey(tables["train"], first, ({"problem": "multilabel"} if further else {}) | given, columns)
    targets = [found.target, *sheet.find_all(further, "--target")]
    target = "labels" if found.has_labels else "quantity" if found.is_quantity else "class"
    metric = chosen_metric(request.metric, target)
    named = {key: sheet.find_all(given.get(key), key) for key in (*_COLUMN_KEYS, "group_by", "time_by")}
    try:
        plan = plan_columns(columns, found, targets, named)
    except InputError as error:
        guess = "" if first else f"\nThe column to predict was guessed to be {found.target!a}; --target names another."
        raise InputError(f"{error}{guess}") from error
    splits, others = _other_splits(tables, found.target, given)

    dataset: Section = {"type": "Table", "data_path": tables["train"], "target": targets if further else found.target}
    if target != "class" and "problem" not in given:
        dataset |= {"task": "regression"} if found.is_quantity else {"problem": "multilabel"}
    dataset |= splits | given
    reasons: dict[str, str] = {}  # for each decision, by its key in the step `search`
    for key in _COLUMN_KEYS:
        if own := {name: why for name, why in getattr(plan, key).items() if key != "split_dates" or key not in given}:
            dataset[key] = [*named[key], *own]
            reasons[f"dataset.{key}"] = "; ".join(f"{name!a} {why}" for name, why in own.items())
    if plan.many_valued and "max_categories" not in given:
        size = request.limits().size or math.inf
        dataset["max_categories"] = int(min(_MOST_CATEGORIES, size / _BYTES_A_CATEGORY + 50) // len(plan.many_valued))
        reasons["dataset.max_categories"] = f"{', '.join(map(ascii, plan.many_valued))}: encoded by target statistics"
    if (texts := [*named["text"], *plan.text]) and "vocabulary" not in given:
        dataset["vocabulary"], reasons["dataset.vocabulary"] = vocabulary_for(columns, texts)

    learners = _learners(plan, texts, dataset)
    cells = found.rows * max(len(plan.inputs), 10)
    core_seconds = _TRANSFORMER_SECONDS * ("MiniLM" in learners) + found.rows**0.5 * _CORE_SECONDS_A_ROOT_OF_ROWS
    available = request.core_seconds if request.core_seconds < math.inf else max(core_seconds, _AMPLE_SECONDS)
    folds = 1 if cells > available * _CELLS_A_SECOND or "MiniLM" in learners else 5
    folds = 8 if folds > 1 and found.rows < _FEW_ROWS and available >= _AMPLE_SECONDS else folds
    validation, refits = _validation(dataset, found.rows, folds, columns)
    dataset |= {key: value for key, value in validation.items() if key not in given}
    metric = metric if metric not in (None, "loss") else _default_metric(target, plan.classes, metric)
    objective = "log_loss" if target == "class" else metric
    algorithm: Section = {"type": "PortfolioSearch", "objective_keys": objective, "learners": learners}
    if plan.is_skewed:
        algorithm["skewed_target"] = True
        reasons["search_algorithm.skewed_target"] = "so most trials learn its logarithm, and validation decides"
    algorithm |= model_limits(request.limits(), dataset)
    search = {
        "pipe_step": {"type": "SearchPipeStep"},
        "search_algorithm": algorithm,
        "dataset": dataset,
        "trainer": {"metric": trainer_metrics(metric, *_USUAL_METRICS[target])},
    }
    ensemble = {"pipe_step": {"type": "EnsemblePipeStep"} | ({"refit": True} if refits else {})}
    names = ", ".join(map(ascii, targets))
    kind = {"quantity": "the number", "labels": "the labels", "class": f"the {plan.classes:,} classes of"}[target]
    warnings = [f"{name!a} alone gives the target away; {_GIVEAWAY_ADVICE}" for name in plan.giveaways]
    return Draft(
        about=f"{found.rows:,} rows, to predict {kind} {names}.{others}",
        # Each worker holds the table, and a transformer gains more from threads than from a second trial.
        general={"parallel_search": not (cells > _LARGE_CELLS or "MiniLM" in learners)},
        steps={"search": search, "ensemble": ensemble, "export": _EXPORT},
        comments=_COMMENTS | {f"search.{key}": reason for key, reason in reasons.items()},
        decisions=[f"{key.rpartition('.')[2]}: {reason}" for key, reason in reasons.items()],
        warnings=warnings,
        core_seconds=core_seconds,
    )


def _default_metric(target: str, classes: int, written: str | None) -> str:
    if target == "class":
        return "auc" if classes == 2 and written is None else "log_loss"
    return "rmse" if target == "quantity" else "mean_ap"


def _learners(plan: ColumnPlan, texts: list[str], dataset: Section) -> list[str]:
    learners: list[str] = ["LinearModel"] if set(plan.inputs) <= set(texts) else list(TABLE_LEARNERS)
    if plan.classes > _MANY_CLASSES and "CatBoost" in learners:  # for which it is slow
        learners.remove("CatBoost")
    return [*learners, "MiniLM"] if texts and dataset["vocabulary"] == "pretrained" else learners


def _validation(dataset: Section, rows: int, folds: int, columns: Columns) -> tuple[Section, bool]:
    """Return the keys that hold items out, and whether the chosen models must be fitted again on all rows."""
    keys: Section = {} if "test" in dataset else {"test_portion": 0}
    if dataset.keys() & {"val", "train_portion", "folds"}:
        return keys, "time_by" in dataset
    if "time_by" in dataset:
        return keys | {"train_portion": 0.8}, True
    if folds == 1:
        return keys | {"train_portion": round(1 - min(0.1, _MOST_HELD_OUT / rows), 3)}, False
    groups = columns.sheet.find_all(dataset.get("group_by"), "group_by")
    units = columns[groups[0]].keys.n_unique() if groups else rows
    return keys | {"folds": max(2, min(folds, units // 2))}, False
