"""The functions that users call from Python."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from vega.budget import PROBE_SECONDS
from vega.budget.estimate import Estimate
from vega.config.limits import Limits, parse_budget
from vega.config.node import Node, Origin
from vega.errors import InputError, SettingError
from vega.inference import stored_model
from vega.inference.prediction_files import COLUMNS, as_frame
from vega.models.base import names_an_estimator
from vega.networks.mindspore.limits import require_mindspore
from vega.pipeline.estimate import estimate_pipeline
from vega.pipeline.objects import registering_objects, standing_in
from vega.pipeline.optimize import objective_pipeline, search_section
from vega.pipeline.options import Options, Source
from vega.pipeline.result import FitResult, RunResult
from vega.pipeline.run import run_pipeline
from vega.pipeline.stored_task import open_predictor
from vega.pipeline.study import Study
from vega.report.models import Model
from vega.report.progress import Progress, ProgressGroup
from vega.report.server import ReportServer
from vega.storage.files import nearby

if TYPE_CHECKING:
    import polars as pl
    from torch import nn

    from vega.datasets.new_data import Input
    from vega.presets.compress_result import CompressResult


def fit(
    data: Any,
    *,
    target: str | Sequence[str] | None = None,
    budget: str | float | None = None,
    max_parameters: str | float | None = None,
    max_size: str | float | None = None,
    max_latency: str | float | None = None,
    metric: str | None = None,
    problem: str | None = None,
    group: Any = None,
    test: Any = None,
    ignore_value: int | str | None = None,
    scale: int | None = None,
    task_id: str | None = None,
    output: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    strict: bool = False,
    resume: bool = False,
    from_step: str | None = None,
    retry_failed: bool = False,
    accept_code_changes: bool = False,
    quiet: bool = False,
) -> FitResult:
    """Find, train and export the best small model for some data. The options are the flags of `vega fit`.

    `data` and `test` are each a path, a pandas or Polars frame, a pair (inputs, targets) or a torch Dataset of such
    pairs. Data in memory is saved in the task's folder. For such data, `group` may list the group of each item.
    Raises InputError for a mistake that is found before any work starts, and RunFailed if a step fails.
    """
    from vega.cli.display import show_answer
    from vega.presets import Request, fitting
    from vega.presets.in_memory import InMemory

    options = Options(
        task_id=task_id,
        output=output,
        workers=workers,
        seed=seed,
        budget=budget,
        overrides=overrides or {},
        strict=strict,
        resume=resume,
        from_step=from_step,
        retry_failed=retry_failed,
        accept_code_changes=accept_code_changes,
    )
    data_path, test_path = (Path(each) if isinstance(each, str | os.PathLike) else None for each in (data, test))
    column = group if isinstance(group, str) else None
    in_memory = InMemory(data, None if test_path else test, None if column else group)
    if data_path and not (in_memory.test is None and in_memory.groups is None):
        raise InputError("with a path as the data, `test` must be a path too, and `group` a name or a pattern")
    request = Request(
        data=data_path or Path(),
        targets=[
            str(name) for name in ([] if target is None else [target] if isinstance(target, str | int) else target)
        ],
        test=test_path,
        problem=problem,
        group=column,
        ignore_value=ignore_value,
        scale=scale,
        metric=metric,
        max_parameters=max_parameters,
        max_size=max_size,
        max_latency=max_latency,
    )
    with _running(quiet) as display:
        task_dir = fitting.fit(request, options, display, None if data_path else in_memory)
    if not quiet:
        show_answer(task_dir)
    with ReportServer(task_dir) as reports:
        return FitResult.of(reports)


def run(
    pipeline: Source,
    *,
    task_id: str | None = None,
    output: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    seed: int | None = None,
    budget: str | float | None = None,
    overrides: Mapping[str, Any] | None = None,
    strict: bool = False,
    resume: bool = False,
    from_step: str | None = None,
    retry_failed: bool = False,
    accept_code_changes: bool = False,
    quiet: bool = False,
) -> RunResult:
    """Run a pipeline file or dict. The options are `vega-run`'s flags; `overrides` maps dotted keys to values.

    In a dict, a class, a function, a module, a data set or a loader may stand in the place of a registered name.
    Raises InputError for a mistake that is found before any work starts, and RunFailed if a step fails.
    """
    options = Options(
        task_id=task_id,
        output=output,
        workers=workers,
        seed=seed,
        budget=budget,
        strict=strict,
        resume=resume,
        from_step=from_step,
        retry_failed=retry_failed,
        accept_code_changes=accept_code_changes,
    )
    with registering_objects() as objects:
        return _run(objects.named(pipeline), replace(options, overrides=objects.named(overrides or {})), quiet)


def _run(pipeline: Source, options: Options, quiet: bool) -> RunResult:
    from vega.cli.display import show_results

    with _running(quiet) as display:
        task_dir = run_pipeline(pipeline, options, display)
    if not quiet:
        show_results(task_dir)
    with ReportServer(task_dir) as reports:
        return RunResult.of(reports)


@contextmanager
def _running(quiet: bool) -> Iterator[Progress]:
    """Yield the display of a run. If the user interrupts it, the exception says how to go on."""
    from vega.cli.display import showing_progress
    from vega.cli.output import Outcome

    outcome = Outcome()
    try:
        with nullcontext(Progress()) if quiet else showing_progress() as display:
            yield ProgressGroup(display, outcome)
    except KeyboardInterrupt as interrupt:
        if outcome.task_dir:
            interrupt.add_note(f"To continue, repeat the call with task_id={outcome.task_dir.name!r}, resume=True")
        raise


def estimate(
    pipeline: Source,
    *,
    output: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    seed: int | None = None,
    budget: str | float | None = None,
    overrides: Mapping[str, Any] | None = None,
    strict: bool = False,
    probe_seconds: float = PROBE_SECONDS,
) -> Estimate:
    """Forecast a pipeline's time, memory and disk from a short probe run, which leaves no trace.

    Raises InputError for a mistake in the file, and for a step that fails in that run.
    """
    with registering_objects() as objects:
        changes = objects.named(overrides or {})
        options = Options(output=output, workers=workers, seed=seed, budget=budget, overrides=changes, strict=strict)
        return estimate_pipeline(objects.named(pipeline), options, probe_seconds)


def compress(
    model: "nn.Module",
    train: Any,
    val: Any = None,
    *,
    max_latency: str | float | None = None,
    max_size: str | float | None = None,
    max_parameters: str | float | None = None,
    budget: str | float = "10m",
    loss: Any = None,
    metric: Any = None,
    problem: str | None = None,
    task_id: str | None = None,
    output: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    from_step: str | None = None,
    retry_failed: bool = False,
    accept_code_changes: bool = False,
    quiet: bool = False,
) -> "CompressResult":
    """Prune, distill and quantize a trained module until its ONNX file meets the limits. The module is not changed.

    `train` and `val` are each a Dataset, a DataLoader or a tuple of arrays. Without limits, half of the MACs are cut.
    Raises InputError for a mistake that is found before any work starts, and RunFailed if a step fails.
    """
    options = Options(
        task_id=task_id,
        output=output,
        seed=seed,
        budget=budget,
        resume=resume,
        from_step=from_step,
        retry_failed=retry_failed,
        accept_code_changes=accept_code_changes,
    )
    from vega.cli.output import print_line, print_table
    from vega.presets.compress_result import CompressResult
    from vega.presets.own_model import compression_pipeline

    try:
        limits = Limits(max_parameters, max_size, max_latency)
    except SettingError as error:
        raise InputError(f"max_{error}") from error
    data, parts = (
        {"train": train} | ({} if val is None else {"val": val}),
        {"loss": loss, "metric": metric, "problem": problem},
    )
    with registering_objects() as objects:
        pipeline = compression_pipeline(objects, model, data, parts, limits, parse_budget(str(budget)) < math.inf)
        with _running(quiet) as display:
            task_dir = run_pipeline(pipeline, replace(options, overrides=objects.named(overrides or {})), display)
        with ReportServer(task_dir) as reports:
            result = CompressResult.of(reports)
    if not quiet:
        print_table(*result.table())
        print_line(f"Report: {nearby(result.report)}")
    return result


def optimize(
    objective: Callable[..., Any],
    space: Sequence[Mapping[str, Any]] | Mapping[str, Any],
    *,
    trials: int | None = None,
    algorithm: str | Mapping[str, Any] | None = None,
    direction: str | Mapping[str, str] | None = None,
    epochs: int | None = None,
    initial: Sequence[Mapping[str, Any]] | None = None,
    constraints: str | Sequence[str] | None = None,
    seed: int | None = None,
    workers: int | None = None,
    budget: str | float | None = None,
    task_id: str | None = None,
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
    retry_failed: bool = False,
    accept_code_changes: bool = False,
    quiet: bool = False,
) -> RunResult:
    """Tune `objective(hps)`, which returns a result, or yields one after each of its `epochs` and may be stopped early.

    `space` is a dict of `Float`, `Int` and `Choice`, a list of hyperparameters, or a whole `search_space` section.
    A result is a number, or a mapping if `direction` is one such as {"loss": "min", "size": "min"}. A number is
    minimized unless `direction` says otherwise. The search runs in this process and writes no files, unless `workers`,
    `budget`, `task_id` or `output` is given. It is then a pipeline of one step, with a task folder.
    """
    from vega.cli.display import in_notebook

    options = Options(
        task_id=task_id,
        output=output,
        workers=workers,
        seed=seed,
        budget=budget,
        resume=resume,
        retry_failed=retry_failed,
        accept_code_changes=accept_code_changes,
    )
    if not options.resumes and all(each is None for each in (workers, budget, task_id, output)):
        keys: dict[str, Any] = {"epochs": epochs, "initial": initial, "constraints": constraints, "seed": seed or 0}
        study = Study(space, direction=direction, algorithm=algorithm, **keys)
        with _running(quiet or not in_notebook()) as display:
            return study.optimize(objective, trials, display)
    sections = search_section(space, algorithm, direction, initial, constraints, epochs)
    with registering_objects() as objects:
        return _run(objective_pipeline(objects, objective, sections, trials, epochs), options, quiet)


def get_network(name: str, *, input_shape: Sequence[int] | None = None, **arguments: Any) -> "nn.Module":
    """Build a registered network. Built-in ones assume 3 x 32 x 32 inputs and 10 classes unless told otherwise."""
    from vega.networks.assembly import build_alone

    given = {"input_shape": input_shape} if input_shape else {}
    return build_alone(Node.of({"type": name, **arguments}, Origin("get_network")), given)


@overload
def load_model(
    source: str | os.PathLike[str] | Model, backend: Literal["pytorch"] = ..., *, network: Any = ...
) -> "nn.Module": ...
@overload
def load_model(source: str | os.PathLike[str] | Model, backend: Literal["mindspore"]) -> Any: ...
def load_model(source: str | os.PathLike[str] | Model, backend: str = "pytorch", *, network: Any = None) -> Any:
    """Return a trained network, ready to evaluate: a torch module on the CPU, or a MindSpore cell.

    `source` is a task's or a step's folder (for its best model), a `model_N.pth` in one, an export, or a Model.
    A built-in network loads on either back end, whichever has trained it. No code that `source` names is run. So
    import a network of your own first, or pass it as `network`: the module as it was before any pruning, or its class.
    For an estimator, the fitted model is returned in place of a network.
    """
    if backend not in ("pytorch", "mindspore"):
        raise InputError(f"backend is {backend!r}; give 'pytorch' or 'mindspore'")
    stored = stored_model.StoredModel.of(source) if isinstance(source, Model) else stored_model.locate(Path(source))
    if network is not None:
        with standing_in(stored.desc["type"].as_text, network):
            return stored_model.load_module(stored)
    stored_model.require_imported(stored, *stored_model.MODEL_KINDS)
    if names_an_estimator(stored.desc):
        return stored_model.load_fitted(stored)
    if backend == "pytorch":
        return stored_model.load_module(stored)
    require_mindspore()
    from vega.networks.mindspore.builder import load_cell

    return load_cell(stored.desc, stored.model.fitted_to, stored_model.require_weights(stored))


def predict(
    model: str | os.PathLike[str],
    *inputs: Any,
    every_class: bool = False,
    keep: str | Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
) -> "pl.DataFrame":
    """Return what `vega predict` writes: `input`, `prediction` and `probability` for each image or row.

    An input is a path, a Polars or pandas frame, a dict of columns, a dict for one row, a list of such dicts, or an
    array of inputs as the network takes them. An array can also hold raw images as bytes, or raw rows if `vega.fit`
    was given an array of those. `keep` names columns of a table to copy, such as an id.

    A model for segmentation or super-resolution needs `output`, a folder for its images. Each `prediction` is then the
    path of one of those.
    """
    import numpy as np

    from vega.datasets.new_data import as_input
    from vega.inference.image_predictions import ImagePredictor, refuse_columns
    from vega.presets.in_memory import images_for_model, rows_for_model

    if not inputs:
        raise InputError("give the images, folders or tables to predict from")
    given = [as_input(each) for each in inputs]
    predictor = open_predictor(Path(model))
    preprocessing = predictor.stored.model.fitted_to.get("preprocessing") or {}
    with tempfile.TemporaryDirectory() as scratch:
        sources: list[Input] = []
        numbers: dict[object, int] = {}  # that the images of arrays go by
        for place, source in enumerate(given):
            if not isinstance(source, np.ndarray):
                sources.append(source)
            elif files := images_for_model(source, preprocessing, Path(scratch, str(place))):
                sources += files
                numbers |= {str(file): number for number, file in enumerate(files, len(numbers) + 1)}
            else:
                sources.append(source if (table := rows_for_model(source, preprocessing)) is None else table)
        rows: Iterable[Sequence[object]]
        if output is None:
            rows = predictor.rows(sources, every_class, keep)
        elif isinstance(predictor, ImagePredictor) and predictor.writes_images:
            refuse_columns(every_class, keep)
            rows = [COLUMNS, *((name, str(file), None) for name, file in predictor.write(sources, Path(output)))]
        else:
            raise InputError("`output` is for a model that answers with images; save the frame that this one returns")
        return as_frame([(numbers.get(name, name), *others) for name, *others in rows])
