"""The pipeline for a table or a click log: search over small networks, train the winner, and export it.

A table that lists images gets the pipeline for images instead.
"""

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
from vega.presets import Draft, Request, Section
from vega.presets.images import draft_for_images
from vega.presets.metrics import chosen_metric, trainer_metrics
from vega.presets.survey import has_column, read_columns, survey, tables_by_split
from vega.presets.table_limits import room_for_parameters, widths_within
from vega.problems.choice import stated_problem

_TRIALS = 12
_SEARCH_STEPS, _FINAL_STEPS = 150, 3000  # about so many batches train a trial, and the winner
_FEW_ROWS = 5000  # of fewer, under 400 validate, and chance decides between two accuracies
_FOLDS, _FOLD_STEPS = 5, 300
_WIDTHS = (16, 256)
_RATE = {"key": "trainer.optimizer.params.lr", "type": "FLOAT_EXP", "range": [0.0005, 0.02]}
_USUAL_METRICS = {"class": ("accuracy",), "quantity": ("r2score", "mse"), "labels": ("mean_ap",)}
_CLICK_ROW_BYTES = 240
_CORE_SECONDS_A_STEP, _CORE_SECONDS_A_ROW = 0.005, 5e-5


def draft_for_files(request: Request) -> Draft:
    """Draft the steps for a table, a folder of tables or a click log."""
    data = request.data
    files = sorted(path for path in data.iterdir() if path.is_file()) if data.is_dir() else [data]
    if any(map(is_click_log, files)):
        return _draft_for_click_log(request, files)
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
    given = request.given_keys("group_by")
    first, further = next(iter(request.targets), None), request.targets[1:]
    stated = {"problem": "multilabel"} if further else {}
    found = survey(tables["train"], first, stated | given, columns)
    splits, others = _other_splits(tables, found.target, given)
    target = "labels" if found.has_labels else "quantity" if found.is_quantity else "class"
    names = ", ".join(map(ascii, [found.target, *further]))
    about = f"{found.rows:,} rows, to predict the {'number' if found.is_quantity else target} {names}."
    dataset: Section = {"type": "Table", "data_path": tables["train"]}
    dataset["target"] = [found.target, *further] if further else found.target
    if target != "class" and "problem" not in given:
        dataset |= {"task": "regression"} if found.is_quantity else {"problem": "multilabel"}
    dataset, comments = dataset | splits | given, {}
    if found.left_out:
        own = given.get("ignore") or []
        dataset["ignore"] = [*([own] if isinstance(own, str) else own), *found.left_out]
        comments["search.dataset.ignore"] = "; ".join(f"{name!a} {why}" for name, why in found.left_out.items())

    most_parameters, widths = widths_within(request.limits(), dataset, _WIDTHS)
    space: list[Section] = [
        {"key": "network.widths", "type": "INT_EXP" if len(widths) > 1 else "ORDINAL", "range": widths},
        {"key": "network.depth", "type": "INT", "range": [1, 3]},
        {"key": "network.dropout", "type": "FLOAT", "range": [0, 0.4]},
    ]
    draft = _draft(request, dataset, "MLP", space, target, found.rows, 64, most_parameters)
    return replace(draft, about=about + others, comments=comments | draft.comments)


def _draft_for_click_log(request: Request, files: list[Path]) -> Draft:
    dataset = {"type": "Criteo", "data_path": request.data, "buckets": 10_000} | request.given_keys("group_by")
    space = [{"key": "network.embedding", "type": "ORDINAL", "range": [4, 8, 16]}]
    rows = sum(path.stat().st_size for path in files) // _CLICK_ROW_BYTES
    draft = _draft(request, dataset, "WideDeep", space, "class", rows, 1024, room_for_parameters(request.limits()))
    comments = {"search.dataset.buckets": "codes for each category"} | draft.comments
    return replace(draft, about="A click log.", comments=comments, is_quick_to_read=False)  # that could take hours


def _draft(
    request: Request,
    dataset: Section,
    network: str,
    space: list[Section],
    target: str,
    rows: int,
    batch_size: int,
    most_parameters: int | None,
) -> Draft:
    is_table = dataset["type"] == "Table"
    metric = chosen_metric(request.metric, target) or "loss"
    trainer: Section = {"optimizer": "AdamW", "lr_scheduler": "OneCycleLR"}
    if metric != "loss":
        trainer["metric"] = trainer_metrics(metric, *(_USUAL_METRICS[target] if is_table else ("auc", "log_loss")))
    if metric == "balanced_accuracy":
        trainer["loss"] = "BalancedSoftmaxLoss"
    comments = {
        "general.quota": "the search tries only networks that are within the limits",
        "search": "chance moves the validation loss less than it moves accuracy" if metric == "loss" else "",
        "search.search_algorithm": "without `trials`, it fills the budget",
        "train": "the winner again, for longer; only this step sees the test split",
        "export": "an ONNX file, checked against the model and the limits",
    }

    batches = max(1, rows // batch_size)
    final_dataset: Section = {"ref": "search.dataset"}
    final: Section = {"epochs": min(max(_FINAL_STEPS // batches, 10 if is_table else 1), 60)}
    if is_table and target == "class" and rows < _FEW_ROWS and not dataset.keys() & {"val", "train_portion", "folds"}:
        # Such a table is soon overfitted, so the winner trains for just as long as it did when it won.
        epochs = min(max(_FOLD_STEPS // batches, 5), 30)
        trainer |= {"epochs": epochs, "valid_interval": epochs}
        dataset, final_dataset, final = dataset | {"folds": _FOLDS}, final_dataset | {"folds": 1}, {"refit": True}
        comments["search.dataset.folds"] = "with so few rows, each of them validates once"
        comments["train"] = "the winner again, on all the rows of the folds; only this step sees the test split"
        steps = (_TRIALS * _FOLDS + 1) * epochs * batches
    else:
        trainer["epochs"] = min(max(_SEARCH_STEPS // batches, 3), 20)
        if batches > _SEARCH_STEPS:
            trainer["max_train_steps"] = _SEARCH_STEPS
        if is_table and target == "class" and metric == "loss":
            final["perfs_cmp_key"] = "loss"
        steps = _TRIALS * trainer["epochs"] * min(batches, _SEARCH_STEPS) + final["epochs"] * batches

    search = {
        "pipe_step": {"type": "SearchPipeStep"},
        "search_algorithm": {"type": "AutoSearch", "trials": _TRIALS, "objective_keys": metric},
        "search_space": {"hyperparameters": [*space, _RATE]},
        "dataset": dataset,
        "model": {"model_desc": {"type": network}},
        "trainer": trainer,
    }
    train = {
        "pipe_step": {"type": "FullyTrainPipeStep", "load_weights": False},
        "dataset": final_dataset,
        "trainer": {"ref": "search.trainer", **final},
    }
    quota = {} if most_parameters is None else {"quota": f"parameters <= {most_parameters}"}
    return Draft(
        about="",
        general={**quota, "parallel_search": True},
        steps={"search": search, "train": train, "export": {"pipe_step": {"type": "ExportPipeStep", "ship": True}}},
        comments=comments,
        worker_modules=["vega.datasets.tables.table"],
        core_seconds=steps * (_CORE_SECONDS_A_STEP + batch_size * _CORE_SECONDS_A_ROW),
    )
