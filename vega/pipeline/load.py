"""From a file and flags to one frozen pipeline."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from vega.config.binding import build
from vega.config.budget import Budget, read_budget
from vega.config.findings import Findings, nearest, refusal, suggestion
from vega.config.general import GeneralSettings
from vega.config.node import Node, Origin
from vega.config.python_file import run_file
from vega.config.quota import Quota, read_quota
from vega.config.reader import read_file
from vega.config.refs import RefResolver
from vega.config.task import unsafe_name_reason
from vega.errors import InputError
from vega.pipeline.locations import check_locations, with_data_at
from vega.pipeline.options import Options, Source
from vega.pipeline.timm_step import without_timm_callback
from vega.registry.plugins import Plugin
from vega.report.records import Objectives
from vega.storage.layout import TaskFolder

_RESERVED_STEP_NAMES = ("general", "pipeline", "_steps_", "reports.json")
_SUFFIXES = (".yml", ".yaml", ".json")


@dataclass(frozen=True)
class Step:
    name: str
    written: Node | None  # refs resolved, paths as written, so that it stays the same when folders move; None if broken
    section: Node | None  # with paths expanded


@dataclass(frozen=True)
class Pipeline:
    file_name: str  # of its copy in the task
    source_name: str | None  # None for a mapping
    home: Path  # what `./` means
    root: Node  # with the flags applied
    general: GeneralSettings
    quota: Quota
    budget: Budget | None
    folder: TaskFolder
    plugins: tuple[Plugin, ...]
    steps: tuple[Step, ...]
    stored_objectives: Mapping[str, Objectives] = field(default_factory=dict)  # of the steps that a resume goes on with


def load_pipeline(source: Source, options: Options, findings: Findings) -> Pipeline:
    """Read a pipeline and import its plug-ins. Raises ConfigError only for what makes further checks pointless."""
    path = None if isinstance(source, Mapping) else Path(source).expanduser()
    home = path.absolute().parent if path else Path.cwd()
    sys.path.extend(folder for folder in dict.fromkeys(map(str, (Path.cwd(), home))) if folder not in sys.path)
    if path is None:
        root = Node.of(source)
    else:
        root = run_file(path) if path.suffix.lower() == ".py" else read_file(path, findings)
    if not root.is_mapping:
        raise refusal(root.origin, "expected a mapping with 'pipeline' and a section for each step")
    root = options.apply(root, findings)

    section = root["general"].map_text(lambda text: expand_paths(text, home))
    if isinstance(section["cluster"].value, str):
        section = section.with_entries({"cluster": Node({"address": section["cluster"]}, section["cluster"].origin)})
    general = build(GeneralSettings, section, findings) or GeneralSettings()
    for key, reason in general.unsupported().items():
        findings.error(section[key], reason)
    if options.resumes and general.task.task_id is None and not section["task"]["task_id"].given:
        findings.error(Node(None, Origin("--resume")), "say which task, with -t ID")
    task_id = general.task.task_id or datetime.now().strftime("%m%d.%H%M%S.%f")[:-3]
    folder = TaskFolder(Path(general.task.local_base_path).absolute() / task_id)

    plugins = load_plugins(section["plugins"], home, findings)
    file_name = path.name if path and path.suffix.lower() in _SUFFIXES else "pipeline.yml"
    resolver, steps = RefResolver(root, findings), []
    for name in _step_names(root, file_name, findings):
        written = resolver.step(name) if root[name].is_mapping else None
        written = written and without_timm_callback(written, findings)
        if written and written["dataset"].given and options.data_place.given:
            written = with_data_at(written, options.data_place)
            root = root.with_entries({name: root[name].with_entries({"dataset": written["dataset"]})})
        steps.append(Step(name, written, written and written.map_text(lambda text: expand_paths(text, home, folder))))
    sections = [step.section for step in steps if step.section]
    if options.data_place.given and not any(step["dataset"].given for step in sections):
        findings.warn(options.data_place, "is not used, since no step has a `dataset`")
    check_locations(section, sections, findings)
    quota = read_quota(general.quota, findings)
    return Pipeline(
        file_name,
        path.name if path else None,
        home,
        root,
        general,
        quota,
        read_budget(section, quota, findings),
        folder,
        plugins,
        tuple(steps),
    )


def expand_paths(text: str, home: Path, task: TaskFolder | None = None) -> str:
    if text.startswith("./"):
        text = str(home / text)
    elif text.startswith("~/"):
        text = os.path.expanduser(text)  # noqa: PTH111 (Path would drop a trailing slash)
    return text.replace("{local_base_path}", str(task.root)) if task else text


def _step_names(root: Node, file_name: str, findings: Findings) -> list[str]:
    listed = root["pipeline"]
    names: list[str] = []
    for item in listed.items:
        name = item.as_text
        if reason := unsafe_name_reason(name):
            findings.error(item, reason)
        elif name.lower() in (*_RESERVED_STEP_NAMES, file_name.lower()):
            findings.error(item, f"'{name}' is reserved; give the step another name")
        elif name.lower() in map(str.lower, names):
            findings.error(item, f"'{name}' is listed twice; to repeat a step, give it a second name")
        else:
            names.append(name)
            if name not in root:
                others = root.without("general", "pipeline").entries
                findings.error(item, f"there is no section '{name}'{suggestion(name, others)}")
            elif not root[name].is_mapping:
                findings.error(root[name], "a step is a mapping with 'pipe_step' and its other sections")
    for key, child in root.without("general", "pipeline", *names).entries.items():
        if guess := nearest(
            key, [known for known in ("general", "pipeline") if known not in root or known == "general"]
        ):
            findings.error(child, f"unknown key; did you mean '{guess}'?")
    if not listed.items:
        findings.error(listed, "needs the list of steps to run, as in pipeline: [search, train]")
    return names


def load_plugins(listed: Node, home: Path, findings: Findings) -> tuple[Plugin, ...]:
    plugins, errors = [], findings.error_count
    for item in listed.items:
        with findings.blaming(item):
            plugins.append(plugin := _plugin(item.as_text, home))
            try:
                plugin.load()
            except SystemExit as error:
                raise InputError(f"the plug-in exited (status {error.code}) while it was being imported") from error
    if findings.error_count > errors:
        findings.raise_errors()  # every class of that plug-in would be reported as unknown
    return tuple(plugins)


def _plugin(name: str, home: Path) -> Plugin:
    if not name.lower().endswith(".py") and "/" not in name:
        return Plugin(name)
    if not (path := home / name).is_file():
        neighbours = [other.name for other in path.parent.glob("*.py")]
        raise InputError(f"there is no file {path}{suggestion(path.name, neighbours) if neighbours else ''}")
    return Plugin.from_file(path)
