"""Vega's further commands, each a program of its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from vega.cli.output import exit_statuses, print_json
from vega.errors import InputError, RunFailed

INFERENCE_FILE = "result.csv"
_PATIENCE_SECONDS = 30
TaskId = typer.Option("-t", "--task_id", "--task-id", metavar="ID", help="The task's name.")


def inference(
    desc: Annotated[Path, typer.Option("-c", "--model_desc", metavar="FILE", help="Such as desc_1.json.")],
    weights: Annotated[Path, typer.Option("-m", "--model", metavar="FILE", help="Such as model_1.pth.")],
    images: Annotated[Path, typer.Option("-dp", "--data_path", metavar="DIR", help="A folder of images.")],
    output: Annotated[Path, typer.Option("-o", "--output_file", metavar="FILE")] = Path(INFERENCE_FILE),
    data_format: Annotated[str, typer.Option("-df", "--data_format", metavar="KIND")] = "classification",
    backend: Annotated[str, typer.Option("-b", "--backend", metavar="NAME")] = "pytorch",
    device: Annotated[str, typer.Option("-d", "--device", metavar="NAME", help="It runs on the CPU anyway.")] = "GPU",
    plugins: Annotated[list[str] | None, typer.Option("--plugin", metavar="FILE", help="Import this first.")] = None,
) -> None:
    """Write each image's class number, as CSV without a header. See also `vega predict`."""
    with exit_statuses():
        from vega.cli.using import write_class_numbers
        from vega.compat.environment import set_backend
        from vega.compat.inference import class_numbers
        from vega.pipeline.stored_task import import_plugins

        if data_format.lower() not in ("classification", "c"):
            raise InputError(f"--data_format is {data_format!r}, and only classification is supported")
        set_backend(backend, device)
        import_plugins(plugins or [])
        write_class_numbers(lambda: class_numbers(desc, weights, images, print), [desc, weights], images, output)


def progress(
    task_id: Annotated[str, TaskId],
    root: Annotated[Path, typer.Option("-r", "--root_path", metavar="DIR", help="Of the tasks.")] = Path("tasks"),
) -> None:
    """Print a task's progress as JSON, in Vega's shape. See also `vega status`."""
    with exit_statuses():
        from vega.compat.reporting import task_progress

        print_json(task_progress(root / task_id))


def process(as_json: Annotated[bool, typer.Option("-j", "--json", help="Print only JSON.")] = False) -> None:
    """List the tasks that you are running on this machine."""
    with exit_statuses():
        from vega.cli.output import print_line, print_table
        from vega.pipeline.running import running_tasks

        tasks = [{"pid": t.driver.pid, "task_id": t.folder.name, "task_dir": str(t.folder)} for t in running_tasks()]
        if as_json:
            print_json(tasks)
        elif tasks:
            print_table("", ["process", "task", "folder"], [[str(value) for value in task.values()] for task in tasks])
        else:
            print_line("No task is running.")


def kill(
    pid: Annotated[int | None, typer.Option("-p", "--pid", metavar="N", help="As vega-process shows it.")] = None,
    task_id: Annotated[str | None, TaskId] = None,
    every: Annotated[bool, typer.Option("-a", "--all", help="All your tasks on this machine.")] = False,
    force: Annotated[bool, typer.Option("-f", "--force", help="Kill at once; alone, all your tasks.")] = False,
) -> None:
    """Stop running tasks, which can then be resumed. No other process is touched."""
    with exit_statuses():
        from vega.cli.output import print_line
        from vega.pipeline.running import running_tasks, stop

        if (named := (pid is not None) + (task_id is not None) + every) > 1 or not (named or force):
            raise InputError("give one of -p PID, -t ID and -a")
        tasks = [t for t in running_tasks() if pid in (None, t.driver.pid) and task_id in (None, t.folder.name)]
        if not tasks and (pid, task_id) != (None, None):
            raise InputError(f"{task_id or pid} is no running task of yours; vega-process lists them")
        if len(tasks) > 1 and task_id:
            raise InputError(f"{len(tasks)} running tasks are named {task_id}; choose one with -p")
        if left := stop(tasks, _PATIENCE_SECONDS, force):
            raise RunFailed(f"{left[0].folder} is still running; add -f")
        print_line("\n".join(f"Stopped {task.folder}" for task in tasks) or "No task is running.")


def verify_cluster(
    master: Annotated[str, typer.Option("-m", "--master", metavar="HOST", help="This machine, as the others see it.")],
    slaves: Annotated[list[str], typer.Option("-s", "--slaves", metavar="HOST...", help="The others.")],
    more: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    shared: Annotated[Path | None, typer.Option("-n", "--nfs_folder", metavar="DIR", help="All must share it.")] = None,
    port: Annotated[int, typer.Option("-p", "--port", min=1, max=65535, help="At which they reach this one.")] = 8786,
) -> None:
    """Check that each host can be reached by ssh, can start a worker, and can reach this machine."""
    with exit_statuses():
        from vega.cli.output import print_line
        from vega.config.general import ClusterSettings
        from vega.pipeline.cluster_check import check_hosts

        cluster, faults = ClusterSettings(master_ip=master, slaves=[*slaves, *(more or ())], listen_port=port), 0
        for host, fault in check_hosts(cluster, shared):
            print_line(f"{host} {fault or 'is ready'}")
            faults += bool(fault)
        if faults:
            raise RunFailed(f"{faults} of {len(cluster.slaves)} hosts cannot be used")


COMMANDS: dict[str, Callable[..., None]] = {
    "vega-inference": inference,
    "vega-progress": progress,
    "vega-process": process,
    "vega-kill": kill,
    "vega-verify-cluster": verify_cluster,
}
