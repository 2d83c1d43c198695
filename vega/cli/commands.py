"""The subcommands of `vega` and their flags. Each imports what it needs itself, so that `--help` is quick."""

import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vega.budget import PROBE_SECONDS
from vega.cli import flags
from vega.cli.output import argument, exit_statuses, option, print_json, print_line, print_table, process_start, switch
from vega.cli.vegas_commands import Json, Plugins
from vega.version import VERSION

if TYPE_CHECKING:
    from vega.pipeline.options import Options
    from vega.presets import Request

HELP_FLAGS = {"help_option_names": ["-h", "--help"]}
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.info.context_settings = HELP_FLAGS


def _command(name: str) -> Callable[[Callable[..., None]], object]:
    """Register a subcommand whose errors and signals end as a message and an exit status."""
    return lambda function: app.command(name)(exit_statuses()(function))


def _given(arguments: dict[str, Any], *others: str) -> dict[str, Any]:
    """Return the arguments that the user gave, except those named in `others`."""
    return {name: value for name, value in arguments.items() if name not in others and value is not None}


def _request_and_options(given: dict[str, Any]) -> "tuple[Request, Options]":
    """Divide the flags of `vega fit` or `vega init` into those about the data and the model, and those of a run."""
    from vega.pipeline.options import Options
    from vega.presets import Request

    asked = {field.name: given.pop(field.name) for field in fields(Request) if field.name in given}
    return Request(**asked), Options(**given, begun=process_start())


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"vega-nas {VERSION}")
        raise typer.Exit


@app.callback()
def _commands(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Search for a small neural network, train it and export it.

    Begin with `vega fit DATA`. It writes a pipeline file, which you can also edit and give to `vega run`. Each run is
    called a task, and keeps its results in a folder of its own.
    """


@app.command("fit")
def fit(
    context: typer.Context,
    data: flags.Data,
    targets: flags.Targets = None,
    budget: flags.FitBudget = None,
    max_parameters: flags.MaxParameters = None,
    max_size: flags.MaxSize = None,
    max_latency: flags.MaxLatency = None,
    metric: flags.Metric = None,
    problem: flags.Problem = None,
    group: flags.Group = None,
    test: flags.Test = None,
    ignore_value: flags.IgnoreValue = None,
    scale: flags.Scale = None,
    task_id: flags.TaskId = None,
    output: flags.Output = None,
    workers: flags.Workers = None,
    seed: flags.Seed = None,
    assignments: flags.FitAssignments = None,
    strict: flags.Strict = False,
    resume: flags.Resume = False,
    from_step: flags.FromStep = None,
    retry_failed: flags.RetryFailed = False,
    accept_code_changes: flags.AcceptCodeChanges = False,
    data_url: flags.DataUrl = None,
    data_dir: flags.DataDir = None,
    train_url: flags.TrainUrl = None,
    device_target: flags.Device = None,
) -> None:
    """Find, train and export the best small model for your data.

    This is `vega init` and then `vega run`. The model to ship is tasks/ID/export/model.onnx, and the pipeline that made
    it is tasks/ID/pipeline.yml. A run that was stopped continues with `-t ID --resume`.
    """
    given = _given(locals(), "context") | context.obj
    with exit_statuses() as outcome:
        from vega.cli.display import show_answer, showing_progress
        from vega.presets import fitting
        from vega.report.progress import ProgressGroup

        with showing_progress() as display:
            task_dir = fitting.fit(*_request_and_options(given), ProgressGroup(display, outcome))
        show_answer(task_dir)


@app.command("run")
def run(
    context: typer.Context,
    file: flags.File,
    task_id: flags.TaskId = None,
    output: flags.Output = None,
    workers: flags.Workers = None,
    seed: flags.Seed = None,
    budget: flags.Budget = None,
    assignments: flags.Assignments = None,
    strict: flags.Strict = False,
    resume: flags.Resume = False,
    from_step: flags.FromStep = None,
    retry_failed: flags.RetryFailed = False,
    accept_code_changes: flags.AcceptCodeChanges = False,
    data_url: flags.DataUrl = None,
    data_dir: flags.DataDir = None,
    train_url: flags.TrainUrl = None,
    device_target: flags.Device = None,
) -> None:
    """Run the steps of a pipeline file.

    The results go to tasks/ID. A run that was stopped continues with `-t ID --resume`. The flags of Huawei's Vega, such
    as -es for the epochs and -bs for the batch size, work too.
    """
    given = _given(locals(), "context", "file") | context.obj
    with exit_statuses() as outcome:
        from vega.cli.display import show_results, showing_progress
        from vega.pipeline.options import Options
        from vega.pipeline.run import run_pipeline
        from vega.report.progress import ProgressGroup

        with showing_progress() as display:
            task_dir = run_pipeline(file, Options(**given, begun=process_start()), ProgressGroup(display, outcome))
        show_results(task_dir)


@_command("check")
def check(
    context: typer.Context,
    file: flags.File,
    workers: flags.Workers = None,
    seed: flags.Seed = None,
    budget: flags.Budget = None,
    assignments: flags.Assignments = None,
    strict: flags.Strict = False,
    data_url: flags.DataUrl = None,
    data_dir: flags.DataDir = None,
    device_target: flags.Device = None,
    as_json: Json = False,
) -> None:
    """Find a pipeline's mistakes without running it.

    It reads no data, and gives the line of each mistake.
    """
    given = _given(locals(), "context", "file", "as_json") | context.obj
    from vega.cli.checking import check_file
    from vega.pipeline.options import Options

    raise typer.Exit(check_file(file, Options(**given), as_json))


@_command("estimate")
def estimate(
    context: typer.Context,
    file: flags.File,
    output: flags.Output = None,
    workers: Annotated[int | None, option("N", "Forecast for this many trials at once.")] = None,
    seed: flags.Seed = None,
    budget: flags.Budget = None,
    assignments: flags.Assignments = None,
    strict: flags.Strict = False,
    probe_seconds: Annotated[float, option("S", "Measure for this many seconds.")] = PROBE_SECONDS,
    data_url: flags.DataUrl = None,
    data_dir: flags.DataDir = None,
    device_target: flags.Device = None,
    as_json: Json = False,
) -> None:
    """Forecast a pipeline's time, memory and disk use.

    It measures a short probe run, and leaves no task behind.
    """
    given = _given(locals(), "context", "file", "probe_seconds", "as_json") | context.obj
    from vega.cli.checking import show_estimate
    from vega.pipeline.estimate import estimate_pipeline
    from vega.pipeline.options import Options
    from vega.report.progress import LineProgress

    with redirect_stdout(sys.stderr):  # plug-ins may print
        options = Options(**given, begun=process_start())
        found = estimate_pipeline(file, options, probe_seconds, LineProgress(print_line))
    if as_json:
        print_json(found.to_dict())
    else:
        show_estimate(found)


@_command("init")
def init(
    data: flags.Data,
    file: Annotated[Path, option("FILE", "Write the pipeline to this file.", "-o", "--output")] = Path("pipeline.yml"),
    targets: flags.Targets = None,
    budget: flags.FitBudget = None,
    max_parameters: flags.MaxParameters = None,
    max_size: flags.MaxSize = None,
    max_latency: flags.MaxLatency = None,
    metric: flags.Metric = None,
    problem: flags.Problem = None,
    group: flags.Group = None,
    test: flags.Test = None,
    ignore_value: flags.IgnoreValue = None,
    scale: flags.Scale = None,
    workers: flags.Workers = None,
    seed: flags.Seed = None,
    assignments: flags.FitAssignments = None,
) -> None:
    """Write the pipeline that `vega fit` would run, for you to edit."""
    given = _given(locals(), "file")
    from vega.presets.pipeline_file import write_starter

    notes = write_starter(*_request_and_options(given), file)
    print_line("\n".join([*notes, f"Wrote {file}. To run it: {shlex.join(['vega-run', str(file)])}"]))


@_command("status")
def status(task_dir: flags.TaskDir, as_json: Json = False) -> None:
    """Show the progress and results of a task."""
    from vega.cli.display import show_status
    from vega.report.status import task_status

    (print_json if as_json else show_status)(task_status(task_dir))


@_command("report")
def report(
    task_dir: flags.TaskDir,
    file: Annotated[Path | None, option("FILE", "[default: TASK_DIR/report.html]", "-o", "--output")] = None,
) -> None:
    """Write a task's results as a web page, even as it runs."""
    from vega.cli.using import write_report

    write_report(task_dir, file)


@_command("predict")
def predict(
    model: Annotated[Path, argument("A task's folder, a folder from `vega export`, or the ONNX file in that.")],
    inputs: Annotated[list[Path], argument("Images, folders of images, or tables.")],
    file: Annotated[
        Path | None, option("PATH", "A .csv, .tsv, .parquet or .json file, or a folder for images.", "-o", "--output")
    ] = None,
    every_class: Annotated[bool, switch("Add a column with each class's probability.", "--every-class")] = False,
    keep: Annotated[list[str] | None, option("COLUMN", "Copy a table's column, such as an id. Repeatable.")] = None,
    plugins: Plugins = None,
) -> None:
    """Print a trained model's predictions for new data."""
    from vega.cli import using

    using.predict(model, inputs, file, every_class, plugins or [], keep or [])


@_command("export")
def export(
    task_dir: flags.TaskDir,
    folder: Annotated[Path | None, option("DIR", "[default: TASK_DIR/export]", "-o", "--output")] = None,
    step: Annotated[str | None, option("NAME", "The model's step. [default: the last with a model]")] = None,
    model: Annotated[int | None, option("ID", "The trial that trained the model. [default: the best]")] = None,
    onnx: Annotated[bool, typer.Option(help="Write an ONNX file beside the weights.")] = True,
    int8: Annotated[bool, switch("Also write an ONNX file that is quantized to int8.", "--int8")] = False,
    end_to_end: Annotated[bool, switch("Make the ONNX file take raw images and give answers.", "--end-to-end")] = False,
    form: Annotated[str | None, option("NAME", "float32, int8_weights or int8. [default: the model's own]")] = None,
    tolerance: Annotated[float | None, option("X", "The relative error allowed in ONNX's outputs.", min=0)] = None,
    int8_tolerance: Annotated[float | None, option("X", "Fail if int8 loses more than X of the metric.", min=0)] = None,
    data: Annotated[str | None, option("PATH", "The task's data, if it has moved since the run.")] = None,
    plugins: Plugins = None,
) -> None:
    """Save a task's model for deployment, and validate it."""
    settings = _given(locals(), "task_dir", "folder", "step", "model", "data", "plugins")
    from vega.cli.display import show_export
    from vega.inference.export_folder import ExportSettings
    from vega.pipeline.stored_task import export_from_task

    how, plugins = ExportSettings(**settings), plugins or []
    show_export(export_from_task(task_dir, folder, how, step_name=step, model_id=model, data=data, plugins=plugins))


@_command("compare")
def compare(task_dirs: Annotated[list[Path], argument("The tasks' folders.")], as_json: Json = False) -> None:
    """Compare the results and settings of several tasks."""
    from vega.cli.display import show_task_comparison
    from vega.inference.best_model import compare_tasks

    (print_json if as_json else show_task_comparison)(compare_tasks(task_dirs))


@_command("list")
def list_components(
    kind: Annotated[str | None, argument("Show the options of one kind, such as network or optimizer.")] = None,
    plugins: Plugins = None,
    as_json: Json = False,
    markdown: Annotated[bool, switch("Print the reference of all keys, as Markdown.", "--markdown")] = False,
) -> None:
    """List the networks, optimizers and other components."""
    from vega.cli.reference import list_registry

    list_registry(kind, plugins or [], as_json, markdown)


@_command("install-horovod")
def install_horovod(
    quick: Annotated[bool, switch("Build sooner, without the compiler's optimization.", "--quick")] = False,
) -> None:
    """Build Horovod for the installed torch (takes minutes)."""
    from vega.horovod import install

    raise typer.Exit(install.install_horovod(quick))


@_command("ascend-launch")
def ascend_launch(
    script: Annotated[Path, argument("Your training script.")],
    arguments: Annotated[list[str] | None, argument("Arguments for the script, after --.")] = None,
    rank_table: Annotated[Path | None, option("FILE", "The servers and devices. [default: $RANK_TABLE_FILE]")] = None,
    hccn_conf: Annotated[Path | None, option("FILE", "This server's addresses. [default: /etc/hccn.conf]")] = None,
    hccl_timeout: Annotated[int, option("S", "The ranks must connect within this many seconds.", min=1)] = 120,
    hyperparameters: Annotated[Path | None, option("FILE.ini", "Pass its [config] section as --key=value.")] = None,
    mindrecord_dir: Annotated[
        str | None, option("DIR", "The data, passed on as a full path.", "--mindrecord-dir", "--mindrecord_dir")
    ] = None,
    load_checkpoint_path: Annotated[
        str | None, option("FILE", "Passed on as a full path.", "--load-checkpoint-path", "--load_checkpoint_path")
    ] = None,
    log_dir: Annotated[Path, option("DIR", "Each rank works and logs in DIR/LOG<device id>.")] = Path(),
    cmd_file: Annotated[Path | None, option("FILE", "Write the launch as a shell script, and start nothing.")] = None,
) -> None:
    """Start a script on each Ascend device of this server."""
    from vega.ascend import launch_script
    from vega.ascend.launch_plan import describe_cores, plan_ranks
    from vega.config.rank_table import read_rank_table
    from vega.report.text import counted

    table = read_rank_table(rank_table)
    server = table.this_server(hccn_conf)
    settings = launch_script.read_hyperparameters(hyperparameters) if hyperparameters else {}
    paths = {"mindrecord_dir": mindrecord_dir, "load_checkpoint_path": load_checkpoint_path}
    command = launch_script.script_arguments(script, table.size, settings, arguments or (), paths)
    ranks = plan_ranks(table, server, command, log_dir, hccl_timeout)
    title = f"Server {server.id} has {len(ranks)} of {counted(table.size, 'rank')}"
    rows = [[rank.device.rank, rank.device.id, describe_cores(rank.cores), str(rank.log)] for rank in ranks]
    print_table(title, ["rank", "device", "cores", "log"], rows)
    if cmd_file:
        launch_script.write_launch_script(ranks, cmd_file)
        print_line(f"Wrote {cmd_file}; nothing was started.")
    else:
        launch_script.run_ranks(ranks)
        print_line(f"{counted(len(ranks), 'rank')} finished.")
