"""The commands and their flags. Each imports what it needs, so that `--help` is quick."""

import logging
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from vega.budget import PROBE_SECONDS
from vega.cli.output import exit_statuses, print_json, process_start
from vega.cli.vegas_commands import COMMANDS
from vega.quick_start import hurry
from vega.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.info.context_settings = {"help_option_names": ["-h", "--help"]}

File = Annotated[Path, typer.Argument(help="The pipeline, in YAML, JSON or Python.", show_default=False)]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, by its dotted key. Repeatable."),
]
Workers = Annotated[int | None, typer.Option(metavar="N", help="How many trials run at once.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="The task's seed.")]
Budget = Annotated[str | None, typer.Option(metavar="TIME", help="Fit the run into this time, such as 30m or 8h.")]
Output = Annotated[
    str | None,
    typer.Option("--output", "--ckpt_save_dir", metavar="DIR", help="Where task folders go; by default ./tasks."),
]
DataUrl = Annotated[
    str | None, typer.Option("--data_url", "--data-url", metavar="URL", help="Where every step's data is.")
]
DataDir = Annotated[
    str | None,
    typer.Option("--data_dir", "--data-dir", metavar="DIR", help="Where --data_url is downloaded to; alone, the data."),
]
DeviceTarget = Annotated[
    str | None, typer.Option("--device_target", "--device-target", metavar="NAME", help="Ascend, GPU or CPU.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Treat unknown keys as errors.")]
TaskDir = Annotated[Path, typer.Argument(help="A task's folder.", show_default=False)]
Plugins = Annotated[
    list[str] | None, typer.Option("--plugin", metavar="FILE", help="Import this file or module first.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"vega-nas {VERSION}")
        raise typer.Exit


def _given(arguments: dict[str, Any], *others: str) -> dict[str, Any]:
    """Return those of a command's arguments that are options of a run, and were given."""
    return {name: value for name, value in arguments.items() if name not in others and value is not None}


@app.callback()
def _commands(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Search for a network and train it, from one pipeline file."""


@app.command()
def run(
    context: typer.Context,
    file: File,
    task_id: Annotated[
        str | None,
        typer.Option("-t", "--task-id", "--task_id", metavar="ID", help="The task's name; by default the time."),
    ] = None,
    output: Output = None,
    workers: Workers = None,
    seed: Seed = None,
    budget: Budget = None,
    assignments: Assignments = None,
    strict: Strict = False,
    resume: Annotated[bool, typer.Option("-r", "--resume", help="Continue or extend the task named by -t.")] = False,
    from_step: Annotated[
        str | None, typer.Option(metavar="NAME", help="Resume, running this step and later ones afresh.")
    ] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Resume, trying failed trials again.")] = False,
    accept_code_changes: Annotated[
        bool, typer.Option("--accept-code-changes", help="Resume although a plug-in's code has changed.")
    ] = False,
    data_url: DataUrl = None,
    data_dir: DataDir = None,
    train_url: Annotated[
        str | None, typer.Option("--train_url", "--train-url", metavar="URL", help="Back the task up below this.")
    ] = None,
    device_target: DeviceTarget = None,
) -> None:
    """Run a pipeline. Vega's flags, such as -es and -bs, work too."""
    flags = _given(locals(), "context", "file") | context.obj
    with exit_statuses() as outcome:
        from vega.cli.display import show_results, showing_progress
        from vega.pipeline.options import Options
        from vega.pipeline.run import run_pipeline
        from vega.report.progress import Everyone

        with showing_progress() as display:
            task_dir = run_pipeline(file, Options(**flags, begun=process_start()), Everyone(display, outcome))
        show_results(task_dir)


@app.command()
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
    device_target: DeviceTarget = None,
    as_json: Json = False,
) -> None:
    """Check a pipeline without running it or reading data."""
    flags = _given(locals(), "context", "file", "as_json") | context.obj
    with exit_statuses():
        from vega.cli.checking import check_file
        from vega.pipeline.options import Options

        raise typer.Exit(check_file(file, Options(**flags), as_json))


@app.command()
def estimate(
    context: typer.Context,
    file: File,
    output: Output = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="What if there were so many workers?")] = None,
    seed: Seed = None,
    budget: Budget = None,
    assignments: Assignments = None,
    strict: Strict = False,
    probe_seconds: Annotated[float, typer.Option(metavar="S", help="How long to measure.")] = PROBE_SECONDS,
    data_url: DataUrl = None,
    data_dir: DataDir = None,
    device_target: DeviceTarget = None,
    as_json: Json = False,
) -> None:
    """Forecast time, memory and disk from a tiny run."""
    flags = _given(locals(), "context", "file", "probe_seconds", "as_json") | context.obj
    with exit_statuses():
        from vega.cli.checking import show_estimate
        from vega.cli.output import print_line
        from vega.pipeline.estimate import estimate_pipeline
        from vega.pipeline.options import Options
        from vega.report.progress import Lines

        with redirect_stdout(sys.stderr):  # plug-ins may print
            found = estimate_pipeline(file, Options(**flags, begun=process_start()), probe_seconds, Lines(print_line))
        print_json(found.to_dict()) if as_json else show_estimate(found)


@app.command()
def init(
    data: Annotated[
        Path, typer.Argument(help="Images, a table, a folder of tables or a click log.", show_default=False)
    ],
    file: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The file to write.")] = Path(
        "pipeline.yml"
    ),
    target: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict.")] = None,
    test: Annotated[Path | None, typer.Option(metavar="PATH", help="The test data, if it lies elsewhere.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A key of the data set. Repeatable.")
    ] = None,
) -> None:
    """Write a first pipeline for your data."""
    with exit_statuses():
        from vega.cli.output import print_line
        from vega.presets.pipeline_file import write_starter

        found = write_starter(data, file, target, test, assignments or ())
        print_line(f"{found}\nWrote {file}. To run it: {shlex.join(['vega-run', str(file)])}")


@app.command()
def status(task_dir: TaskDir, as_json: Json = False) -> None:
    """Show a finished or running task."""
    with exit_statuses():
        from vega.cli.display import show_status
        from vega.report.status import task_status

        (print_json if as_json else show_status)(task_status(task_dir))


@app.command()
def report(
    task_dir: TaskDir,
    file: Annotated[Path | None, typer.Option("-o", "--output", metavar="FILE", help="Write it here instead.")] = None,
) -> None:
    """Write report.html in a task's folder, also while it runs."""
    with exit_statuses():
        from vega.cli.using import write_report

        write_report(task_dir, file)


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="A task's folder, an export or its ONNX file.", show_default=False)],
    inputs: Annotated[list[Path], typer.Argument(help="Images, folders of them, or tables.", show_default=False)],
    file: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="A .csv, .tsv, .parquet or .json file; else it prints."),
    ] = None,
    every_class: Annotated[bool, typer.Option("--every-class", help="Add each class's probability.")] = False,
    plugins: Plugins = None,
) -> None:
    """Predict with a task's best model or an export."""
    with exit_statuses():
        from vega.cli import using

        using.predict(model, inputs, file, every_class, plugins or [])


@app.command()
def export(
    task_dir: TaskDir,
    folder: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="DIR", help="By default `export` in the task's folder.")
    ] = None,
    step: Annotated[str | None, typer.Option(metavar="NAME", help="By default the last that has a model.")] = None,
    model: Annotated[int | None, typer.Option(metavar="ID", help="By default the best.")] = None,
    onnx: Annotated[bool, typer.Option(help="Write an ONNX file.")] = True,
    int8: Annotated[bool, typer.Option("--int8", help="Write one rounded to int8 too.")] = False,
    tolerance: Annotated[float | None, typer.Option(min=0, metavar="X", help="Of the ONNX file's outputs.")] = None,
    int8_tolerance: Annotated[float | None, typer.Option(min=0, metavar="X", help="Of int8's main metric.")] = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="Where the data is, if it has moved.")] = None,
    plugins: Plugins = None,
) -> None:
    """Write a task's model as a folder that stands alone, and check it."""
    settings = _given(locals(), "task_dir", "folder", "step", "model", "data", "plugins")
    with exit_statuses():
        from vega.cli.display import show_export
        from vega.inference.export_folder import ExportSettings
        from vega.pipeline.stored_task import export_from_task

        how = ExportSettings(**settings)
        show_export(
            export_from_task(task_dir, folder, how, step_name=step, model_id=model, data=data, plugins=plugins or [])
        )


@app.command()
def compare(
    task_dirs: Annotated[list[Path], typer.Argument(help="The tasks' folders.", show_default=False)],
    as_json: Json = False,
) -> None:
    """Show several tasks' results, and the settings in which they differ."""
    with exit_statuses():
        from vega.cli.using import show_comparison
        from vega.inference.best_model import compare_tasks

        (print_json if as_json else show_comparison)(compare_tasks(task_dirs))


@app.command("list")
def list_components(
    kind: Annotated[str | None, typer.Argument(help="Such as network or optimizer; without it, all names.")] = None,
    plugins: Plugins = None,
    as_json: Json = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the reference of all keys and kinds.")] = False,
) -> None:
    """List the registered components and their options."""
    with exit_statuses():
        from vega.cli.reference import list_registry

        list_registry(kind, plugins or [], as_json, markdown)


@app.command("install-horovod")
def install_horovod(
    quick: Annotated[bool, typer.Option("--quick", help="Do not optimise, to build sooner.")] = False,
) -> None:
    """Build Horovod against the installed torch, which takes some minutes."""
    with exit_statuses():
        from vega.horovod import install

        raise typer.Exit(install.install_horovod(quick))


@app.command("ascend-launch")
def ascend_launch(
    script: Annotated[Path, typer.Argument(help="The training script.", show_default=False)],
    arguments: Annotated[list[str] | None, typer.Argument(help="More arguments for it, after --.")] = None,
    rank_table: Annotated[Path | None, typer.Option(metavar="FILE", help="By default $RANK_TABLE_FILE.")] = None,
    hccn_conf: Annotated[Path | None, typer.Option(metavar="FILE", help="By default /etc/hccn.conf.")] = None,
    hccl_timeout: Annotated[int, typer.Option(metavar="S", min=1, help="How long ranks wait to connect.")] = 120,
    hyperparameters: Annotated[
        Path | None, typer.Option(metavar="FILE.ini", help="Pass its [config] section on as --key=value.")
    ] = None,
    mindrecord_dir: Annotated[
        str | None, typer.Option("--mindrecord-dir", "--mindrecord_dir", metavar="DIR", help="Passed on.")
    ] = None,
    load_checkpoint_path: Annotated[
        str | None, typer.Option("--load-checkpoint-path", "--load_checkpoint_path", metavar="FILE", help="Passed on.")
    ] = None,
    log_dir: Annotated[Path, typer.Option(metavar="DIR", help="Where the folders LOG<device id> go.")] = Path(),
    cmd_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the launch as a shell script, and start nothing.")
    ] = None,
) -> None:
    """Start a script once for each Ascend device of this server."""
    with exit_statuses():
        from vega.ascend.launch_plan import plan_ranks, read_hyperparameters, script_arguments
        from vega.cli.checking import launch
        from vega.config.rank_table import read_rank_table

        table = read_rank_table(rank_table)
        server = table.this_server(hccn_conf)
        settings = read_hyperparameters(hyperparameters) if hyperparameters else {}
        paths = {"mindrecord_dir": mindrecord_dir, "load_checkpoint_path": load_checkpoint_path}
        command = script_arguments(script, table.size, settings, arguments or (), paths)
        launch(plan_ranks(table, server, command, log_dir, hccl_timeout), table, server, cmd_file)


def main(program: str = "vega") -> None:
    hurry()
    _show_warnings()
    arguments = sys.argv[1:]
    if program != "vega":
        alone = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
        command = COMMANDS.get(program, run)
        alone.command(no_args_is_help=program != "vega-process", context_settings=app.info.context_settings)(command)
        arguments, options = _with_vegas_flags(arguments) if command is run else (arguments, {})
        return alone(arguments, prog_name=program, obj=options)  # type: ignore[no-any-return]
    first = arguments[0] if arguments else "--help"
    commands = [command.name or getattr(command.callback, "__name__", "") for command in app.registered_commands]
    is_file = first not in commands and ("." in first or Path(first).is_file())
    is_flag_of_run = first.startswith("-") and first not in ("-h", "--help", "--version")
    arguments, options = ["run", *arguments] if is_file or is_flag_of_run else arguments, {}
    if arguments[:1] in (["run"], ["check"], ["estimate"]):
        arguments, options = _with_vegas_flags(arguments)
    app(arguments, prog_name="vega", obj=options)


def _show_warnings() -> None:
    """Print what the package logs, such as a table's unseen values, as our other warnings are printed."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logger = logging.getLogger("vega")
    logger.addHandler(handler)
    logger.propagate = False


def _with_vegas_flags(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    with exit_statuses():
        from vega.compat.flags import split_flags

        return split_flags(arguments)
