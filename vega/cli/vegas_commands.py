"""The command line of Huawei's Vega: its separate programs, such as `vega-kill`, and its short flags for a run."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from vega.cli.output import INFERENCE_FILE, option, print_json, print_line, print_table, switch
from vega.config.diagnostics import config_error
from vega.config.node import Node, Origin
from vega.config.reader import parse_scalar
from vega.errors import InputError, RunFailed

Json = Annotated[bool, switch("Print only JSON, for a program to read.", "--json")]
Plugins = Annotated[list[str] | None, option("FILE", "First import your own file or module. Repeatable.", "--plugin")]
_TASK_ID = option("ID", "The name of the task's folder.", "-t", "--task_id", "--task-id")
_KILL_SECONDS = 30  # that a task is given to stop by itself

# Vega's flags -> the keys of the pipeline that they set, where * is every step
_KEYS = {
    "-b --backend": "general.backend",
    "-dt --dataset": "*.dataset.type",
    "-bs --batch_size": " ".join(f"*.dataset.{part}.batch_size" for part in ("common", "train", "val", "test")),
    "-es --epochs": "*.trainer.epochs",
    "-ps --parallel_search": "general.parallel_search",
    "-pt --parallel_fully_train": "general.parallel_fully_train",
    "-sa --standalone_boot": "general.cluster.standalone_boot",
    "-mi --master_ip": "general.cluster.master_ip",
    "-p --listen_port": "general.cluster.listen_port",
    "-ws --num_workers": "general.cluster.num_workers",
}
_KEYS_BY_FLAG = {flag: keys.split() for flags, keys in _KEYS.items() for flag in flags.split()}
_OUR_FLAGS = {"-d": "--device_target", "--device": "--device_target", "-dp": "--data_dir", "--data_path": "--data_dir"}
_STARTUPS = ("example", "benchmark")


def inference(
    desc: Annotated[Path, option("FILE", "The network's description, such as desc_1.json.", "-c", "--model_desc")],
    weights: Annotated[Path, option("FILE", "The network's weights, such as model_1.pth.", "-m", "--model")],
    images: Annotated[Path, option("DIR", "The folder of images to classify.", "-dp", "--data_path")],
    output: Annotated[Path, option("FILE", "Write the CSV here.", "-o", "--output_file")] = Path(INFERENCE_FILE),
    kind: Annotated[str, option("KIND", "Only classification works.", "-df", "--data_format")] = "classification",
    backend: Annotated[str, option("NAME", "pytorch or mindspore.", "-b", "--backend")] = "pytorch",
    device: Annotated[str, option("NAME", "GPU, CPU or NPU, but it always runs on the CPU.", "-d", "--device")] = "GPU",
    plugins: Plugins = None,
) -> None:
    """Classify images, and write each one's class number as CSV without a header. See also `vega predict`."""
    from vega.cli.using import write_class_numbers
    from vega.compat.environment import set_backend
    from vega.compat.inference import class_numbers
    from vega.pipeline.stored_task import import_plugins

    if kind.lower() not in ("classification", "c"):
        raise InputError(f"--data_format is {kind!r}, and only classification is supported")
    set_backend(backend, device)
    import_plugins(plugins or [])
    write_class_numbers(lambda: class_numbers(desc, weights, images, print), [desc, weights], images, output)


def progress(
    task_id: Annotated[str, _TASK_ID],
    root: Annotated[Path, option("DIR", "The folder that holds the tasks.", "-r", "--root_path")] = Path("tasks"),
) -> None:
    """Print a task's progress as the JSON that Huawei's Vega prints. See also `vega status`."""
    from vega.compat.reporting import task_progress

    print_json(task_progress(root / task_id))


def process(as_json: Annotated[bool, switch("Print only JSON.", "-j", "--json")] = False) -> None:
    """List the tasks that you are running on this machine."""
    from vega.pipeline.running import running_tasks

    tasks = [{"pid": t.driver.pid, "task_id": t.folder.name, "task_dir": str(t.folder)} for t in running_tasks()]
    if as_json:
        print_json(tasks)
    elif tasks:
        print_table("", ["process", "task", "folder"], [[str(value) for value in task.values()] for task in tasks])
    else:
        print_line("No task is running.")


def kill(
    pid: Annotated[int | None, option("N", "The task's process id, as vega-process lists it.", "-p", "--pid")] = None,
    task_id: Annotated[str | None, _TASK_ID] = None,
    every: Annotated[bool, switch("Stop all your tasks on this machine.", "-a", "--all")] = False,
    force: Annotated[bool, switch("Kill at once. Without -t or -p, it kills all your tasks.", "-f", "--force")] = False,
) -> None:
    """Stop running tasks, which can then be resumed. No other process is touched."""
    from vega.pipeline.running import running_tasks, stop

    choices = [pid is not None, task_id is not None, every].count(True)
    if choices > 1 or not (choices or force):
        raise InputError("give one of -p PID, -t ID and -a")
    tasks = [t for t in running_tasks() if pid in (None, t.driver.pid) and task_id in (None, t.folder.name)]
    if not tasks and (pid, task_id) != (None, None):
        raise InputError(f"you have no running task {task_id or pid}; vega-process lists them")
    if len(tasks) > 1 and task_id:
        raise InputError(f"{len(tasks)} running tasks are named {task_id}; choose one with -p")
    if left := stop(tasks, _KILL_SECONDS, force):
        raise RunFailed(f"{left[0].folder} is still running; add -f to kill it")
    print_line("\n".join(f"Stopped {task.folder}" for task in tasks) or "No task is running.")


def verify_cluster(
    master: Annotated[str, option("HOST", "This machine's address, as the other hosts see it.", "-m", "--master")],
    slaves: Annotated[list[str], option("HOST...", "The other hosts.", "-s", "--slaves")],
    more: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    shared: Annotated[Path | None, option("DIR", "Check that all hosts share DIR.", "-n", "--nfs_folder")] = None,
    port: Annotated[int, option("N", "The hosts connect back to this port.", "-p", "--port", min=1, max=65535)] = 8786,
) -> None:
    """Check that each host can be reached by ssh, can start a worker, and can reach this machine."""
    from vega.config.general import ClusterSettings
    from vega.pipeline.cluster_check import check_hosts

    cluster = ClusterSettings(master_ip=master, slaves=[*slaves, *(more or ())], listen_port=port)
    faults = 0
    for host, fault in check_hosts(cluster, shared):
        print_line(f"{host} {fault or 'is ready'}")
        faults += bool(fault)
    if faults:
        raise RunFailed(f"{faults} of {len(cluster.slaves)} hosts cannot be used")


def split_flags(arguments: Sequence[str]) -> tuple[list[str], dict[str, object]]:
    """Split off Huawei Vega's flags, such as `-es`. Return the other arguments, and the `Options` those flags set."""
    words, ours = deque(arguments), []
    flagged: list[tuple[str, Node]] = []
    options: dict[str, object] = {"flagged": flagged}
    while words and words[0] != "--":
        word = words.popleft()
        flag, equals, attached = word.partition("=")
        origin = Origin(flag)
        if flag in _KEYS_BY_FLAG:
            text = _value(word, words)
            flagged += [(key, Node(parse_scalar(text), origin, text)) for key in _KEYS_BY_FLAG[flag]]
        elif flag in ("-sv", "--slaves"):
            hosts = [_value(word, words)]
            while words and not words[0].startswith("-") and not words[0].endswith((".yml", ".yaml", ".json", ".py")):
                hosts.append(words.popleft())
            flagged.append(("general.cluster.slaves", Node.of(hosts, origin)))
        elif flag == "--startup" or (flag == "-s" and words and words[0] in _STARTUPS):
            if (startup := _value(word, words)) not in _STARTUPS:
                raise config_error(origin, f"takes {' or '.join(_STARTUPS)}")
            options["overlay"] = startup if startup == "benchmark" else None
        elif word in ("-s", "--security"):
            flagged.append(("general.security", Node(True, origin)))
        elif word not in ("-m", "--modify", "-f", "--force"):  # accepted, but they switch nothing here
            ours.append(_OUR_FLAGS.get(flag, flag) + equals + attached)
    return [*ours, *words], options


def _value(word: str, rest: deque[str]) -> str:
    """Return the value of `--flag=VALUE`, or else take it from the words that follow the flag."""
    if "=" in word:
        return word.partition("=")[2]
    if not rest or rest[0].startswith("-"):
        raise config_error(Origin(word), "needs a value")
    return rest.popleft()
