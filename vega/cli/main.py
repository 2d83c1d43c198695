"""The `vega` command and its flags. Each subcommand imports what it needs itself, so that `--help` is quick."""

import logging
import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from vega.budget import PROBE_SECONDS
from vega.cli import vegas_commands
from vega.cli.output import argument, exit_statuses, option, print_json, print_line, print_table, process_start, switch
from vega.cli.vegas_commands import Json, Plugins, split_flags
from vega.quick_start import speed_up_process
from vega.version import VERSION

_HELP_FLAGS = {"help_option_names": ["-h", "--help"]}
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.info.context_settings = _HELP_FLAGS

# The flags that several commands take, or that are too long for a signature.
File = Annotated[Path, argument("The pipeline file, in YAML, JSON or Python.")]
TaskDir = Annotated[Path, argument("The folder that a run wrote, such as tasks/NAME.")]
TaskId = Annotated[str | None, option("ID", "Name the task. [default: the time]", "-t", "--task-id", "--task_id")]
Output = Annotated[str | None, option("DIR", "Keep tasks here. [default: ./tasks]", "--output", "--ckpt_save_dir")]
Workers = Annotated[int | None, option("N", "Run this many trials at once.")]
Seed = Annotated[int | None, option("N", "Seed all of the task's randomness with this number.")]
Budget = Annotated[str | None, option("TIME", "Fit the whole run into this time, such as 30m or 8h.")]
Assignments = Annotated[
    list[str] | None, option("KEY=VALUE", "Override a setting, as in train.trainer.epochs=5. Repeatable.", "--set")
]
Strict = Annotated[bool, switch("Treat unknown keys in the file as errors, not warnings.", "--strict")]
DataUrl = Annotated[str | None, option("URL", "Read every step's data from here.", "--data_url", "--data-url")]
DataDir = Annotated[
    str | None, option("DIR", "Where --data_url is cached, or without it the data.", "--data_dir", "--data-dir")
]
TrainUrl = Annotated[str | None, option("URL", "Keep a backup of the task here.", "--train_url", "--train-url")]
Device = Annotated[str | None, option("NAME", "Train on Ascend, GPU or CPU.", "--device_target", "--device-target")]


def _command(name: str) -> Callable[[Callable[..., None]], object]:
    """Register a subcommand whose errors and signals end as a message and an exit status."""
    return lambda function: app.command(name)(exit_statuses()(function))


def _given(arguments: dict[str, Any], *others: str) -> dict[str, Any]:
    """Return the arguments that the user gave, except those named in `others`."""
    return {name: value for name, value in arguments.items() if name not in others and value is not None}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"vega-nas {VERSION}")
        raise typer.Exit


@app.callback()
def _commands(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Search for a neural network and train it, as a pipeline file describes.

    Begin with `vega init DATA`, which writes such a file, and then `vega run pipeline.yml`. Each run is called a task,
    and keeps its results in a folder of its own.
    """


@app.command("run")
def run(
    context: typer.Context,
    file: File,
    task_id: TaskId = None,
    output: Output = None,
    workers: Workers = None,
    seed: Seed = None,
    budget: Budget = None,
    assignments: Assignments = None,
    strict: Strict = False,
    resume: Annotated[bool, switch("Continue the task named by -t, or extend it.", "-r", "--resume")] = False,
    from_step: Annotated[str | None, option("NAME", "Resume, but run this step and later ones again.")] = None,
    retry_failed: Annotated[bool, switch("Resume, and run the failed trials again.", "--retry-failed")] = False,
    accept_code_changes: Annotated[bool, switch("Allow changed code on resuming.", "--accept-code-changes")] = False,
    data_url: DataUrl = None,
    data_dir: DataDir = None,
    train_url: TrainUrl = None,
    device_target: Device = None,
) -> None:
    """Run the steps of a pipeline file.

    The results go to tasks/ID. A run that was stopped continues with `-t ID --resume`. The flags of Huawei's Vega, such
    as -es for the epochs and -bs for the batch size, work too.
    """
    flags = _given(locals(), "context", "file") | context.obj
    with exit_statuses() as outcome:
        from vega.cli.display import show_results, showing_progress
        from vega.pipeline.options import Options
        from vega.pipeline.run import run_pipeline
        from vega.report.progress import ProgressGroup

        with showing_progress() as display:
            task_dir = run_pipeline(file, Options(**flags, begun=process_start()), ProgressGroup(display, outcome))
        show_results(task_dir)


@_command("check")
def check(
    context: typer.Context,
    file: File,
    workers: Workers = None,
    seed: Seed = None,
    budget: Budget = None,
    assignments: Assignments = None,
    strict: Strict = False,
    data_url: DataUrl = None,
    data_dir: DataDir = None,
    device_target: Device = None,
    as_json: Json = False,
) -> None:
    """Find a pipeline's mistakes without running it.

    It reads no data, and gives the line of each mistake.
    """
    flags = _given(locals(), "context", "file", "as_json") | context.obj
    from vega.cli.checking import check_file
    from vega.pipeline.options import Options

    raise typer.Exit(check_file(file, Options(**flags), as_json))


@_command("estimate")
def estimate(
    context: typer.Context,
    file: File,
    output: Output = None,
    workers: Annotated[int | None, option("N", "Forecast for this many trials at once.")] = None,
    seed: Seed = None,
    budget: Budget = None,
    assignments: Assignments = None,
    strict: Strict = False,
    probe_seconds: Annotated[float, option("S", "Measure for this many seconds.")] = PROBE_SECONDS,
    data_url: DataUrl = None,
    data_dir: DataDir = None,
    device_target: Device = None,
    as_json: Json = False,
) -> None:
    """Forecast a pipeline's time, memory and disk use.

    It measures a short probe run, and leaves no task behind.
    """
    flags = _given(locals(), "context", "file", "probe_seconds", "as_json") | context.obj
    from vega.cli.checking import show_estimate
    from vega.pipeline.estimate import estimate_pipeline
    from vega.pipeline.options import Options
    from vega.report.progress import LineProgress

    with redirect_stdout(sys.stderr):  # plug-ins may print
        options = Options(**flags, begun=process_start())
        found = estimate_pipeline(file, options, probe_seconds, LineProgress(print_line))
    if as_json:
        print_json(found.to_dict())
    else:
        show_estimate(found)


@_command("init")
def init(
    data: Annotated[Path, argument("A folder of images, a table, a folder of tables or a click log.")],
    file: Annotated[Path, option("FILE", "Write the pipeline to this file.", "-o", "--output")] = Path("pipeline.yml"),
    target: Annotated[str | None, option("COLUMN", "The table's column to predict.")] = None,
    test: Annotated[Path | None, option("PATH", "The test data, if it is not inside DATA.")] = None,
    assignments: Annotated[list[str] | None, option("KEY=VALUE", "Set a dataset key. Repeatable.", "--set")] = None,
) -> None:
    """Look at your data, and write a first pipeline for it."""
    from vega.presets.pipeline_file import write_starter

    found = write_starter(data, file, target, test, assignments or ())
    print_line(f"{found}\nWrote {file}. To run it: {shlex.join(['vega-run', str(file)])}")


@_command("status")
def status(task_dir: TaskDir, as_json: Json = False) -> None:
    """Show the progress and results of a task."""
    from vega.cli.display import show_status
    from vega.report.status import task_status

    (print_json if as_json else show_status)(task_status(task_dir))


@_command("report")
def report(
    task_dir: TaskDir,
    file: Annotated[Path | None, option("FILE", "[default: TASK_DIR/report.html]", "-o", "--output")] = None,
) -> None:
    """Write a task's results as a web page, even as it runs."""
    from vega.cli.using import write_report

    write_report(task_dir, file)


@_command("predict")
def predict(
    model: Annotated[Path, argument("A task's folder, a folder from `vega export`, or the ONNX file in that.")],
    inputs: Annotated[list[Path], argument("Images, folders of images, or tables.")],
    file: Annotated[Path | None, option("FILE", "Save as .csv, .tsv, .parquet or .json.", "-o", "--output")] = None,
    every_class: Annotated[bool, switch("Add a column with each class's probability.", "--every-class")] = False,
    plugins: Plugins = None,
) -> None:
    """Print a trained model's predictions for new data."""
    from vega.cli import using

    using.predict(model, inputs, file, every_class, plugins or [])


@_command("export")
def export(
    task_dir: TaskDir,
    folder: Annotated[Path | None, option("DIR", "[default: TASK_DIR/export]", "-o", "--output")] = None,
    step: Annotated[str | None, option("NAME", "The model's step. [default: the last with a model]")] = None,
    model: Annotated[int | None, option("ID", "The trial that trained the model. [default: the best]")] = None,
    onnx: Annotated[bool, typer.Option(help="Write an ONNX file beside the weights.")] = True,
    int8: Annotated[bool, switch("Also write an ONNX file that is quantized to int8.", "--int8")] = False,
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


def main(program: str = "vega") -> None:
    """Run `vega`, or another of the installed programs such as `vega-run`, on this process's arguments."""
    speed_up_process()
    _show_warnings()
    arguments, commands = sys.argv[1:], app
    if program == "vega":
        if arguments and _implies_run(arguments[0]):
            arguments = ["run", *arguments]
        takes_vegas_flags = arguments[:1] in (["run"], ["check"], ["estimate"])
    else:
        name = program.removeprefix("vega-").replace("-", "_")
        takes_vegas_flags = name == "run"
        command = run if takes_vegas_flags else exit_statuses()(getattr(vegas_commands, name))
        commands = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
        commands.command(no_args_is_help=program != "vega-process", context_settings=_HELP_FLAGS)(command)
    with exit_statuses():
        arguments, options = split_flags(arguments) if takes_vegas_flags else (arguments, {})
    commands(arguments, prog_name=program, obj=options)


def _implies_run(word: str) -> bool:
    """Tell whether the first argument is a file or a flag, so that `vega FILE` stands for `vega run FILE`."""
    if word in ("-h", "--help", "--version", *(command.name for command in app.registered_commands)):
        return False
    return word.startswith("-") or "." in word or Path(word).is_file()


def _show_warnings() -> None:
    """Print what the package logs, such as a table's unseen values, as our other warnings are printed."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logger = logging.getLogger("vega")
    logger.addHandler(handler)
    logger.propagate = False
