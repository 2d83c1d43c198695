"""What a search starts from: given configurations, and an earlier search's records."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

from vega.config.binding import build, expect_mapping
from vega.config.dotted import flatten
from vega.config.findings import Findings, suggestion
from vega.config.node import Node
from vega.config.scalars import parse_scalar
from vega.errors import SettingError
from vega.report.ranking import costs, pareto_front
from vega.report.records import Objectives, Status, TrialRecord
from vega.report.server import ReportServer
from vega.search.problem import SearchProblem
from vega.search.space import Sample, Space
from vega.steps.context import CheckContext

_MOST_REPEATED = 5


@dataclass(frozen=True, kw_only=True)
class WarmStart:
    task: str | None = None  # by default this task
    step: str | None = None  # by default the other task's last search

    def __post_init__(self) -> None:
        if not (self.task or self.step):
            raise SettingError("task", "name another task's folder, or in 'step' an earlier step of this one")

    def trials(self, own: ReportServer | None) -> list[TrialRecord]:
        if self.task is None:
            return list(own.store.trials(self.step or "")) if own else []
        with ReportServer(Path(self.task)) as reports:
            searches = [step.name for step in reports.store.steps() if step.searches]
            if (name := self.step or next(reversed(searches), "")) not in searches:
                raise SettingError("step", f"{self.task} has no search '{name}'{suggestion(name, searches)}")
            return list(reports.store.trials(name))


def read_warm_start(node: Node, findings: Findings) -> WarmStart | None:
    section = Node({"task": node}, node.origin) if isinstance(node.value, str) else node
    return build(WarmStart, section, findings) if node.given else None


def check_warm_start(source: WarmStart, node: Node, space: Space, context: CheckContext) -> None:
    if source.task is None and source.step and source.step in context.earlier:
        context.outlook.reads_steps.append(source.step)
    elif source.task is None:
        context.findings.error(node["step"], f"is not an earlier step{suggestion(source.step or '', context.earlier)}")
    elif context.reads_data:
        with context.findings.blaming(node):
            trials = source.trials(None)
            usable = [(t.hps, t.performance) for t in _usable(trials, space, context.outlook.objectives)]
            context.outlook.digests["warm_start"] = hashlib.sha256(json.dumps(usable).encode()).hexdigest()[:16]
            if not usable:
                wanted = ", ".join(context.outlook.objectives)
                context.findings.error(node, f"none of its {len(trials)} trials lies in this space and has {wanted}")


def with_earlier(problem: SearchProblem, trials: list[TrialRecord]) -> SearchProblem:
    """Put the best configurations first, so that this task has their models, and add the other records."""
    usable = _usable(trials, problem.space, problem.objectives)
    admitted = (trial for trial in usable if problem.admits(trial.hps, None))
    front = pareto_front(admitted, problem.objectives, [bound.text for bound in problem.constraints])
    best = [trial.hps for trial in front[:_MOST_REPEATED]]
    return replace(problem, initial=[*problem.initial, *best], earlier=[t for t in usable if t.hps not in best])


def read_initial(node: Node, space: Space, findings: Findings) -> list[Sample]:
    samples = []
    for entry in (entry for entry in node.items if expect_mapping(entry, findings)):
        sample: Sample = {}
        for written, child in entry.entries.items():
            values = {written: child.plain()} if written in space.parameters else flatten({written: child.plain()})
            for key, value in values.items():
                if (parameter := space.parameters.get(key)) is None:
                    findings.error(child, f"'{key}' is not a hyperparameter{suggestion(key, space.parameters)}")
                elif fitting := [v for v in (value, parse_scalar(str(value))) if parameter.contains(v)]:
                    sample[key] = fitting[0]
                else:
                    findings.error(child, f"{value!r} is outside the range of '{key}'")
        samples.append(sample)
    return samples


def _usable(trials: list[TrialRecord], space: Space, objectives: Objectives) -> list[TrialRecord]:
    finished = (t for t in trials if t.status is Status.FINISHED and costs(t.performance, objectives))
    projected = (replace(t, hps={k: v for k, v in t.hps.items() if k in space.parameters}) for t in finished)
    return [trial for trial in projected if space.contains(trial.hps)]
