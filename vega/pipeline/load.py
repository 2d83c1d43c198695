"""Reads a pipeline's file, applies the flags and imports its plug-ins, which gives one frozen `Pipeline`."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path, PurePosixPath

from vega.config.binding import build
from vega.config.diagnostics import Diagnostics, config_error, nearest, suggestion
from vega.config.general import GeneralSettings, TaskSettings, unsafe_name_reason
from vega.config.node import Node, Origin, typed
from vega.config.quota import Budget, Quota, read_budget, read_quota
from vega.config.reader import read_file, run_file
from vega.config.refs import RefResolver
from vega.datasets.base import SPLITS
from vega.errors import InputError
from vega.lazy import aliases
from vega.pipeline.options import Options, Source
from vega.registry.plugins import Plugin
from vega.report.records import Objectives
from vega.storage.layout import TaskFolder
from vega.storage.remote.stores import LOGIN_VARIABLES, check_url
from vega.storage.remote.urls import file_urls

_TIMM_CALLBACK = "TimmTrainerCallback"

# The settings of Vega's callback for timm. Each is `theirs=ours`, or one name for both.
_NETWORK = aliases("""model_name pretrained num_classes initial_checkpoint=checkpoint_path gp=global_pool drop=drop_rate
    drop_path=drop_path_rate drop_block=drop_block_rate bn_momentum bn_eps""")
_DATA = aliases("data_dir=data_path data_path input_size=image_size batch_size workers=num_workers shuffle")
_OPTIMIZER = aliases("opt lr weight_decay momentum opt_eps opt_betas")
_SCHEDULE = aliases("sched epochs decay_epochs decay_rate min_lr warmup_lr warmup_epochs")
_RESERVED_STEP_NAMES = ("general", "pipeline", "_steps_", "reports.json")
_SUFFIXES = (".yml", ".yaml", ".json")


@dataclass(frozen=True)
class Step:
    """One step of a pipeline as it was read, before it is checked."""

    name: str
    written: Node | None  # refs resolved, paths as written, so that it stays the same when folders move; None if broken
    section: Node | None  # with paths expanded


@dataclass(frozen=True)
class Pipeline:
    """A loaded pipeline, with the flags applied and `general` parsed. Its steps have not been checked yet."""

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


def load_pipeline(source: Source, options: Options, diagnostics: Diagnostics) -> Pipeline:
    """Read a pipeline and import its plug-ins. Mistakes go to `diagnostics`; only fatal ones raise ConfigError."""
    path = None if isinstance(source, Mapping) else Path(source).expanduser()
    home = path.absolute().parent if path else Path.cwd()
    sys.path.extend(folder for folder in dict.fromkeys(map(str, (Path.cwd(), home))) if folder not in sys.path)
    if path is None:
        root = Node.of(source)
    else:
        root = run_file(path) if path.suffix.lower() == ".py" else read_file(path, diagnostics)
    if not root.is_mapping:
        raise config_error(root.origin, "expected a mapping with 'pipeline' and a section for each step")
    root = options.apply(root, diagnostics)

    section = root["general"].map_text(lambda text: expand_paths(text, home))
    if isinstance(section["cluster"].value, str):
        section = section.with_entries({"cluster": Node({"address": section["cluster"]}, section["cluster"].origin)})
    general = build(GeneralSettings, section, diagnostics) or GeneralSettings()
    for key, reason in general.unsupported().items():
        diagnostics.error(section[key], reason)
    if options.resumes and general.task.task_id is None and not section["task"]["task_id"].given:
        diagnostics.error(Node(None, Origin("--resume")), "say which task, with -t ID")
    folder = task_folder(general.task)

    plugins = load_plugins(section["plugins"], home, diagnostics)
    file_name = path.name if path and path.suffix.lower() in _SUFFIXES else "pipeline.yml"
    resolver, steps = RefResolver(root, diagnostics), []
    for name in _step_names(root, file_name, diagnostics):
        written = resolver.step(name) if root[name].is_mapping else None
        if written is None:
            steps.append(Step(name, None, None))
            continue
        written = _without_timm_callback(written, diagnostics)
        if written["dataset"].given and options.data_place.given:
            written = with_data_at(written, options.data_place)
            root = root.with_entries({name: root[name].with_entries({"dataset": written["dataset"]})})
        steps.append(Step(name, written, written.map_text(lambda text: expand_paths(text, home, folder))))
    sections = [step.section for step in steps if step.section]
    if options.data_place.given and not any(step["dataset"].given for step in sections):
        diagnostics.warn(options.data_place, "is not used, since no step has a `dataset`")
    _check_locations(section, sections, diagnostics)
    quota = read_quota(general.quota, diagnostics)
    budget, source_name = read_budget(section, quota, diagnostics), path.name if path else None
    return Pipeline(file_name, source_name, home, root, general, quota, budget, folder, plugins, tuple(steps))


def task_folder(settings: TaskSettings) -> TaskFolder:
    """Return the folder that `general.task` names. A task without an id is named after the time."""
    task_id = settings.task_id or datetime.now().strftime("%m%d.%H%M%S.%f")[:-3]
    return TaskFolder(Path(settings.local_base_path).absolute() / task_id)


def expand_paths(text: str, home: Path, task: TaskFolder | None = None) -> str:
    """Expand a leading `./` to `home`, `~/` to the user's home, and `{local_base_path}` to the task folder."""
    if text.startswith("./"):
        text = str(home / text)
    elif text.startswith("~/"):
        text = os.path.expanduser(text)  # noqa: PTH111 (Path would drop a trailing slash)
    return text.replace("{local_base_path}", str(task.root)) if task else text


def load_plugins(listed: Node, home: Path, diagnostics: Diagnostics) -> tuple[Plugin, ...]:
    """Import the listed files and modules. Raises ConfigError if one of them cannot be imported."""
    plugins, errors = [], diagnostics.error_count
    for item in listed.items:
        with diagnostics.blaming(item):
            plugins.append(plugin := _plugin(item.as_text, home))
            try:
                plugin.load()
            except SystemExit as error:
                raise InputError(f"the plug-in exited (status {error.code}) while it was being imported") from error
    if diagnostics.error_count > errors:
        diagnostics.raise_errors()  # every class of that plug-in would be reported as unknown
    return tuple(plugins)


def with_data_at(step: Node, place: Node) -> Node:
    """Return the step with each `data_path` set to `place`. File names and per-split folders are appended to it."""
    if not (dataset := typed(step["dataset"])).is_mapping:
        return step

    def moved(written: Node, is_for_one_split: bool) -> Node:
        name = PurePosixPath(written.as_text if written.given else "")
        is_a_file = name.suffix[1:].isalpha() and name.suffix != PurePosixPath(place.as_text).suffix
        is_inside = is_for_one_split or is_a_file
        return Node(f"{place.as_text.rstrip('/')}/{name.name}", place.origin) if is_inside else place

    parts = [part for part in ("common", *SPLITS) if dataset[part]["data_path"].given]
    differ = len({dataset[part]["data_path"].as_text for part in parts if part != "common"}) > 1
    for part in parts:
        dataset = dataset.with_path(f"{part}.data_path", moved(dataset[part]["data_path"], differ and part != "common"))
    if dataset["data_path"].given or not parts:
        dataset = dataset.with_path("data_path", moved(dataset["data_path"], False))
    return step.with_entries({"dataset": dataset})


def _check_locations(general: Node, steps: list[Node], diagnostics: Diagnostics) -> None:
    """Check URLs without fetching them, and that no credential is on its way into the records or a snapshot."""
    backup = general["task"]["backup_base_path"]
    urls = [url for step in steps for url in file_urls(step)]
    for url in [*urls, backup] if isinstance(backup.value, str) else urls:
        with diagnostics.blaming(url):
            check_url(url.value)
    for name in general["worker"]["env"].items:
        if name.value in LOGIN_VARIABLES:
            diagnostics.error(name, "would put a credential into the snapshot; set it in each node's own environment")


def _step_names(root: Node, file_name: str, diagnostics: Diagnostics) -> list[str]:
    listed = root["pipeline"]
    names: list[str] = []
    for item in listed.items:
        name = item.as_text
        if reason := unsafe_name_reason(name):
            diagnostics.error(item, reason)
        elif name.lower() in (*_RESERVED_STEP_NAMES, file_name.lower()):
            diagnostics.error(item, f"'{name}' is reserved; give the step another name")
        elif name.lower() in map(str.lower, names):
            diagnostics.error(item, f"'{name}' is listed twice; to repeat a step, give it a second name")
        else:
            names.append(name)
            if name not in root:
                others = root.without("general", "pipeline").entries
                diagnostics.error(item, f"there is no section '{name}'{suggestion(name, others)}")
            elif not root[name].is_mapping:
                diagnostics.error(root[name], "a step is a mapping with 'pipe_step' and its other sections")
    misspellable = ["general"] if "pipeline" in root else ["general", "pipeline"]
    for key, child in root.without("general", "pipeline", *names).entries.items():
        if guess := nearest(key, misspellable):
            diagnostics.error(child, f"unknown key; did you mean '{guess}'?")
    if not listed.items:
        diagnostics.error(listed, "needs the list of steps to run, as in pipeline: [search, train]")
    return names


def _plugin(name: str, home: Path) -> Plugin:
    if not name.lower().endswith(".py") and "/" not in name:
        return Plugin(name)
    if not (path := home / name).is_file():
        neighbours = [other.name for other in path.parent.glob("*.py")]
        raise InputError(f"there is no file {path}{suggestion(path.name, neighbours) if neighbours else ''}")
    return Plugin.from_file(path)


def _without_timm_callback(step: Node, diagnostics: Diagnostics) -> Node:
    """Rewrite a step of Vega's `TimmTrainerCallback`, which keeps its network and data in `trainer`, in our terms."""
    trainer = step["trainer"]
    callbacks = trainer["callbacks"].items
    others = tuple(item for item in callbacks if item.as_text != _TIMM_CALLBACK)
    if len(others) == len(callbacks):
        return step
    changed = {"callbacks": Node(others, trainer["callbacks"].origin)}
    for key, kind, names in (("optimizer", "TimmOptimizer", _OPTIMIZER), ("lr_scheduler", "TimmScheduler", _SCHEDULE)):
        if (part := typed(trainer[key])).given and not part["type"].given:
            params = _renamed(part["params"], names, diagnostics)
            changed[key] = part.with_entries({"type": Node(kind, part.origin), "params": params})
    sections = {"trainer": trainer.without("lazy_built", "model_desc", "dataset").with_entries(changed)}
    if (network := trainer["model_desc"]).given:
        desc = _renamed(network, _NETWORK, diagnostics).with_path("type", Node("timm.create_model", network.origin))
        sections["model"] = step["model"].with_entries({"model_desc": desc})
    if (data := trainer["dataset"]).given:
        if data["input_size"].is_list:  # channels, rows and columns
            data = data.with_entries({"input_size": data["input_size"].items[-1]})
        dataset = _renamed(data.without("type"), _DATA, diagnostics).with_path("type", Node("Imagenet", data.origin))
        sections["dataset"] = dataset.merged(typed(step["dataset"])) if step["dataset"].given else dataset
    return step.with_entries(sections)


def _renamed(section: Node, names: Mapping[str, str], diagnostics: Diagnostics) -> Node:
    given = {key: child for key, child in section.entries.items() if child.value not in (None, "")}
    for key, child in given.items():
        if key not in names and child.value:
            diagnostics.warn(child, f"is a setting of {_TIMM_CALLBACK} that has no effect here")
    return Node({names[key]: child for key, child in given.items() if key in names}, section.origin)
