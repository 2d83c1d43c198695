"""The flags of a run, or the arguments of `vega.run`. They override what the pipeline's file says."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vega.config.diagnostics import ConfigError, Diagnostics, config_error, suggestion
from vega.config.node import Node, Origin
from vega.config.reader import parse
from vega.errors import InputError

EVERY_STEP = "*"
_DEVICE_TARGETS = {"Ascend": "NPU", "GPU": "GPU", "MPS": "MPS", "CPU": "CPU"}

Source = str | os.PathLike[str] | Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The command-line flags of a run, or the arguments of `vega.run`, which override the pipeline's file."""

    task_id: str | None = None
    output: str | os.PathLike[str] | None = None
    workers: int | None = None
    seed: int | None = None
    budget: str | float | None = None
    strict: bool = False
    assignments: Sequence[str] = ()  # "dotted.key=value", as typed after --set
    overrides: Mapping[str, object] = field(default_factory=dict)
    resume: bool = False
    from_step: str | None = None
    retry_failed: bool = False
    accept_code_changes: bool = False
    data_url: str | None = None
    data_dir: str | None = None
    train_url: str | None = None
    device_target: str | None = None
    flagged: Sequence[tuple[str, Node]] = ()  # dotted keys, with the values that further flags give them
    overlay: str | None = None  # a top-level section to lay over the file
    fit_arguments: Sequence[str] = ()  # with which `vega fit` would do this job again, under other limits
    begun: float = field(default_factory=time.monotonic)  # from when a budget counts

    @property
    def resumes(self) -> bool:
        """Whether any option asks to resume a stored task."""
        return self.resume or self.retry_failed or self.from_step is not None

    @property
    def data_place(self) -> Node:
        """The data's location from `--data_url` or `--data_dir`, or an empty node if neither is given."""
        flag, place = ("--data_url", self.data_url) if self.data_url else ("--data_dir", self.data_dir)
        return Node(place or None, Origin(flag)).map_text(_from_working_directory)

    def apply(self, root: Node, diagnostics: Diagnostics) -> Node:
        """Return the pipeline's configuration with these options overriding its values."""
        if self.overlay and not root[self.overlay].is_mapping:
            diagnostics.error(root[self.overlay], "is asked for by a flag, but the file has no such section")
        elif self.overlay:
            root = root.without(self.overlay).merged(root[self.overlay])
        for key, value in self._changes(diagnostics):
            top, _, rest = key.partition(".")
            if not all(key.split(".")):
                diagnostics.error(value, "the key has an empty part")
            elif top not in (*root.entries, "general", "pipeline", EVERY_STEP) and not value.is_mapping:
                advice = suggestion(top, [*root.entries, "general"])
                diagnostics.error(value, f"the file has no section '{top}'{advice}")
            else:
                with diagnostics.blaming(value):
                    located = value.map_text(_from_working_directory)
                    root = _in_every_step(root, rest, located) if top == EVERY_STEP else root.with_path(key, located)
        return root

    def _changes(self, diagnostics: Diagnostics) -> Iterator[tuple[str, Node]]:
        yield from self.flagged
        for assignment in self.assignments:
            key, equals, text = assignment.partition("=")
            if not equals:
                raise config_error(Origin("--set", path=assignment), "expected dotted.key=value")
            key = re.sub(r"\[(\d+)\]", r".\1", key.strip())  # messages write an index in brackets
            yield key, _read_value(key, text, diagnostics)
        for key, value in self.overrides.items():
            yield key, Node.of(value, Origin("overrides", path=key))
        flags = {
            "--task-id": ("general.task.task_id", self.task_id),
            "--output": ("general.task.local_base_path", self.output and os.fspath(self.output)),
            "--workers": ("general.workers", self.workers),
            "--seed": ("general.seed", self.seed),
            "--budget": ("general.budget", self.budget),
            "--train_url": ("general.task.backup_base_path", self.train_url or None),
            "--data_dir": ("general.task.download_path", self.data_dir if self.data_url and self.data_dir else None),
            "--device_target": ("general.device_category", self.device_target and _category(self.device_target)),
        }
        yield from ((key, Node(value, Origin(flag))) for flag, (key, value) in flags.items() if value is not None)


def _in_every_step(root: Node, key: str, value: Node) -> Node:
    """Set a key in each step or task that has its section. Any with data counts as having a `trainer` section."""
    section = key.partition(".")[0]

    def changed(step: Node) -> Node:
        tasks = {task.as_text: changed(step[task.as_text]) for task in step["pipe_step"]["tasks"].items}
        has_data = step["dataset"].given or step["trainer"]["dataset"].is_mapping  # as in a step for timm
        if tasks or not (step[section].given or (section in ("trainer", "dataset") and has_data)):
            return step.with_entries(tasks) if tasks else step
        return step.with_path(key, value)

    steps = {item.as_text: changed(root[item.as_text]) for item in root["pipeline"].items if item.as_text in root}
    if all(step == root[name] and not step[section].given for name, step in steps.items()):
        raise InputError(f"no step has a section '{section}'")
    return root.with_entries(steps)


def _category(device_target: str) -> str:
    for name, category in _DEVICE_TARGETS.items():
        if device_target.upper() in (name.upper(), category):
            return category
    advice = suggestion(device_target, _DEVICE_TARGETS)
    raise config_error(Origin("--device_target"), f"unknown device {device_target!r}{advice}")


def _read_value(key: str, text: str, diagnostics: Diagnostics) -> Node:
    origin = Origin("--set", path=key)
    try:
        parsed = parse(text, "--set", diagnostics)
    except ConfigError:
        if text.lstrip().startswith("[") or ": " in text:
            raise config_error(origin, f"{text!r} is not a valid YAML value") from None
        return Node(text, origin, text)
    if text.startswith("{local_base_path}"):
        return Node(text, origin, text)
    if parsed.is_mapping or parsed.is_list:
        return Node.of(parsed.plain(), origin)
    return Node(parsed.value, origin, parsed.text)


def _from_working_directory(text: str) -> str:
    """Resolve a flag's `./` against the working directory, since in the file it would mean the file's folder."""
    return str(Path(text).absolute()) if text.startswith("./") else text
