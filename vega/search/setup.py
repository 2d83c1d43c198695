"""From the `search_algorithm` and `search_space` sections to a strategy.

What a search starts from: given configurations, and an earlier search's records.
"""

import inspect
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from vega.config.attributes import private_config
from vega.config.binding import Count, bind, build, expect_mapping, find_component, signature_of
from vega.config.diagnostics import Diagnostics, nearest, suggestion
from vega.config.node import Node, flatten, typed
from vega.config.quota import Bound, parse_bound, split_clauses
from vega.config.reader import parse_scalar
from vega.errors import InputError, SettingError
from vega.networks.layers import DataShape
from vega.registry import ClassFactory, ClassType
from vega.report.ranking import costs, pareto_front
from vega.report.records import BudgetedCounts, Metrics, Objectives, Status, TrialRecord
from vega.report.server import ReportServer
from vega.search.algorithms import Algorithm
from vega.search.evolution import best_trials
from vega.search.plugin import PluginStrategy, SearchAlgorithm, SearchSpace, space_method
from vega.search.scheduler import FullLength
from vega.search.searcher import RandomSearcher
from vega.search.space import OWN_KEYS, NeedsData, NetworkSpace, Sample, Space
from vega.search.space_reader import SpaceReader
from vega.search.strategy import SearchProblem, Strategy

_MOST_REPEATED = 5
DEFAULT_ALGORITHM = "AutoSearch"
SCREENING_SECONDS = "screening seconds"
_SHARED_KEYS = ("type", "objective_keys", "trials", "policy", "codec", "constraints")
_BUILT_IN_KEYS = ("scheduler", "initial", "warm_start", "screen", "hand_on")
_COUNT_KEYS = {"trials", "num_sample", "num_samples", "total_epochs", "num_generation"}
_ENDLESS = 10**9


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


def read_warm_start(node: Node, diagnostics: Diagnostics) -> WarmStart | None:
    section = Node({"task": node}, node.origin) if isinstance(node.value, str) else node
    return build(WarmStart, section, diagnostics) if node.given else None


def with_earlier(problem: SearchProblem, trials: list[TrialRecord]) -> SearchProblem:
    """Put the best configurations first, so that this task has their models, and add the other records."""
    usable = usable_trials(trials, problem.space, problem.objectives)
    admitted = (trial for trial in usable if problem.admits(trial.hps, None))
    front = pareto_front(admitted, problem.objectives, [bound.text for bound in problem.constraints])
    best = [trial.hps for trial in front[:_MOST_REPEATED]]
    return replace(problem, initial=[*problem.initial, *best], earlier=[t for t in usable if t.hps not in best])


def read_initial(node: Node, space: Space, diagnostics: Diagnostics) -> list[Sample]:
    samples = []
    for entry in (entry for entry in node.items if expect_mapping(entry, diagnostics)):
        sample: Sample = {}
        for written, child in entry.entries.items():
            values = {written: child.plain()} if written in space.parameters else flatten({written: child.plain()})
            for key, value in values.items():
                if (parameter := space.parameters.get(key)) is None:
                    diagnostics.error(child, f"'{key}' is not a hyperparameter{suggestion(key, space.parameters)}")
                elif fitting := [v for v in (value, parse_scalar(str(value))) if parameter.contains(v)]:
                    sample[key] = fitting[0]
                else:
                    diagnostics.error(child, f"{value!r} is outside the range of '{key}'")
        samples.append(sample)
    return samples


def usable_trials(trials: list[TrialRecord], space: Space, objectives: Objectives) -> list[TrialRecord]:
    finished = (t for t in trials if t.status is Status.FINISHED and costs(t.performance, objectives))
    projected = (replace(t, hps={k: v for k, v in t.hps.items() if k in space.parameters}) for t in finished)
    return [trial for trial in projected if space.contains(trial.hps)]


@dataclass(frozen=True, kw_only=True)
class _PluginSettings:
    trials: Count | None = None


@dataclass(frozen=True, kw_only=True)
class _Handover:
    hand_on: Count | None = None


@dataclass(frozen=True, kw_only=True)
class SearchSetup:
    space: Space
    space_section: Node
    algorithm: Algorithm | Callable[[SearchSpace], Any]  # a built-in one, or what creates a user's
    trials: int | None
    scheduler: FullLength | None
    constraints: list[Bound]
    initial: list[Sample]
    warm_start: WarmStart | None
    has_own_count: bool
    screen: "ScreenSettings | None"
    hand_on: int | None
    # What was worked out for each network that the step may start from, which every forecast would repeat.
    memory: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def screening_seconds(self) -> float:
        """Known once a strategy has been made."""
        return float(self.memory.get(SCREENING_SECONDS, 0.0))

    def choose(self, trials: Sequence[TrialRecord], objectives: Objectives) -> list[TrialRecord]:
        """Return the trials to hand on, best first."""
        constraints = [bound.text for bound in self.constraints]
        if self.hand_on is None:
            return pareto_front(trials, objectives, constraints)
        return best_trials(trials, objectives, constraints, self.hand_on)

    def within(self, allotment: BudgetedCounts) -> "SearchSetup":
        trials = _ENDLESS if allotment.endless and not self.has_own_count else allotment.trials
        if trials and isinstance(self.algorithm, Algorithm):
            return replace(self, algorithm=replace(self.algorithm, trials=trials))
        return self

    def strategy(self, problem: SearchProblem, as_record: Callable[[TrialRecord], dict[str, Any]]) -> Strategy:
        if isinstance(algorithm := self.algorithm, Algorithm):
            return algorithm.strategy(problem, self.scheduler)
        return PluginStrategy(
            problem, lambda: algorithm(SearchSpace(self.space_section.plain())), self.trials, as_record
        )


def read_search(step: Node, diagnostics: Diagnostics) -> tuple[SearchSetup | None, Space | None, dict[str, Node]]:
    """Return the setup if all is well, and in any case as much of the space as could be read."""
    section, errors = typed(step["search_algorithm"]), diagnostics.error_count
    component = find_component(ClassType.SEARCH_ALGORITHM, section, diagnostics, default=DEFAULT_ALGORITHM)
    built_in = inspect.isclass(component) and issubclass(component, Algorithm)
    space_section, reader = _space_section(step["search_space"], diagnostics), SpaceReader(diagnostics)
    space: Space | None = Space({})
    # A user's algorithm may read a section of its own making, and a compression has no space until its model is known.
    if (built_in and not component.inherits_weights) or "hyperparameters" in space_section:
        own_keys = (
            ()
            if built_in
            else tuple(key for key in space_section.entries if not nearest(key, ["condition", "forbidden"]))
        )
        space = reader.read(space_section, elsewhere=own_keys)
    algorithm: Any = None
    if built_in:
        algorithm = build(
            component, section, diagnostics, elsewhere=["type", "objective_keys", "constraints", *_BUILT_IN_KEYS]
        )
    elif component is not None:
        algorithm = _plugin_maker(component, section, diagnostics)
    trials = bind(_PluginSettings, section, diagnostics, elsewhere=section.entries).get("trials")
    shared = section if built_in else section.without(*_BUILT_IN_KEYS)  # a user's algorithm may mean its own by them
    extras: dict[str, Any] = {
        "scheduler": _read_scheduler(shared["scheduler"], diagnostics),
        "constraints": _read_constraints(shared["constraints"], diagnostics),
        "initial": read_initial(shared["initial"], space, diagnostics)
        if space and diagnostics.error_count == errors
        else [],
        "warm_start": read_warm_start(shared["warm_start"], diagnostics),
        "screen": _read_screen(shared["screen"], diagnostics),
        "hand_on": bind(_Handover, shared, diagnostics, elsewhere=shared.entries).get("hand_on")
        or (algorithm.hands_on() if isinstance(algorithm, Algorithm) else None),
    }
    if diagnostics.error_count > errors or space is None:
        return None, space, reader.entries
    counted = any(part[key].given for part in (section, section["policy"]) for key in _COUNT_KEYS)
    extras["has_own_count"] = counted or not built_in or not algorithm.can_go_on
    setup = SearchSetup(space=space, space_section=space_section, algorithm=algorithm, trials=trials, **extras)
    return setup, space, reader.entries


def _read_scheduler(node: Node, diagnostics: Diagnostics) -> FullLength | None:
    component = find_component(ClassType.SCHEDULER, node, diagnostics) if node.given else None
    return build(component, typed(node), diagnostics, elsewhere=["type"]) if component else None


def _read_screen(node: Node, diagnostics: Diagnostics) -> "ScreenSettings | None":
    if not node.given or node.value is False:
        return None
    short = Node({} if node.value is True else {"by": node}, node.origin)
    return build(ScreenSettings, node if node.is_mapping else short, diagnostics)


def _read_constraints(node: Node, diagnostics: Diagnostics) -> list[Bound]:
    bounds: list[Bound] = []
    for item in node.items:
        with diagnostics.blaming(item):
            bounds += map(parse_bound, split_clauses(item.as_text))
    return bounds


def _space_section(section: Node, diagnostics: Diagnostics) -> Node:
    if section["type"].as_text.lower() in ("none", "searchspace"):
        return section
    maker = find_component(ClassType.SEARCHSPACE, section, diagnostics)
    if maker is not None and hasattr(maker, "get_space"):
        with diagnostics.blaming(section):
            return Node.of(space_method(maker, "get_space")(SearchSpace(section.plain())), section.origin)
    elif maker is not None:
        diagnostics.error(section["type"], "a search space must define get_space()")
    return section


def _plugin_maker(component: Any, section: Node, diagnostics: Diagnostics) -> Callable[[SearchSpace], Any]:
    if not hasattr(component, "search"):
        diagnostics.error(section["type"], "a search algorithm must define search() and is_completed")
    if section["codec"].given and inspect.isclass(component) and issubclass(component, SearchAlgorithm):
        find_component(ClassType.CODEC, section["codec"], diagnostics)
    signature = signature_of(component)
    first = next(iter(signature.options), None)
    takes_space = first is not None and ("space" in first or first not in section)
    declared = [*_SHARED_KEYS, *private_config(getattr(component, "config", None))]
    arguments = bind(
        component, section, diagnostics, supplied=[first] if takes_space and first else [], elsewhere=declared
    )
    if takes_space and first:
        return lambda space: component(**{first: space}, **arguments)
    return lambda space: component(**({"search_space": space} if signature.takes_any_keyword else {}), **arguments)


@dataclass(frozen=True, kw_only=True)
class ScreenSettings:
    """With several scores in `by`, their ranks are added up. Without `keep`, a tenth is kept."""

    by: str | Annotated[list[str], Field(min_length=1)] = field(default_factory=lambda: ["naswot", "synflow"])
    candidates: Annotated[int, Field(ge=2, le=100_000)] = 200
    keep: Count | None = None

    def __post_init__(self) -> None:
        if (self.keep or 0) > self.candidates:
            raise SettingError("keep", f"is more than the {self.candidates} candidates")

    @property
    def names(self) -> list[str]:
        return [self.by] if isinstance(self.by, str) else self.by


@dataclass(frozen=True)
class Shortlist:
    samples: Sequence[Sample]  # best first
    screened: int
    seconds: float


def shortlist(
    settings: ScreenSettings,
    problem: SearchProblem,
    measure: Callable[[Sample, set[str]], Metrics | str],
    seconds: float,
) -> Shortlist:
    """`measure` gives a network's scores, or why it has none."""
    begun, drawer = time.monotonic(), RandomSearcher(replace(problem, initial=()))
    samples, scores, reason = list[Sample](), list[list[float]](), "the space has none within the quota"
    for number in range(settings.candidates):
        if len(samples) > 1 and time.monotonic() - begun > seconds:
            break
        if (sample := drawer.propose(problem.rng("screen", number))) is None:
            break
        drawer.adopt(number, sample)
        if isinstance(found := measure(sample, set(settings.names)), str):
            reason = found
        else:
            samples.append(sample)
            scores.append([found[name] for name in settings.names])
    if not samples:
        raise InputError(f"no network could be screened: {reason}")
    ranks = (-np.array(scores, float)).argsort(0, kind="stable").argsort(0).sum(1)
    best = ranks.argsort(kind="stable")[: settings.keep or -(-(number + 1) // 10)]
    return Shortlist([samples[index] for index in best], len(samples), time.monotonic() - begun)


def built_in_algorithm(step: Node) -> Algorithm | None:
    """Its mistakes are reported when the search is read."""
    section, unheard = typed(step["search_algorithm"]), Diagnostics()
    component = find_component(ClassType.SEARCH_ALGORITHM, section, unheard, default=DEFAULT_ALGORITHM)
    if inspect.isclass(component) and issubclass(component, Algorithm):
        return build(component, section, unheard, elsewhere=section.entries)
    return None


def translated(step: Node) -> Node:
    """Done before files are read in and an earlier step's network is taken over."""
    if "search_space" in step:
        step = step.with_entries({"search_space": typed(step["search_space"])})
    names_a_network = any(step["model"][key].given for key in ("model_desc", "model_desc_file", "models_folder"))
    if (space := network_space(step)) and space.networks and not names_a_network:
        step = step.with_path("model.model_desc.type", Node(space.networks[0], step["search_space"].origin))
    algorithm = built_in_algorithm(step)
    return algorithm.translated(step) if algorithm else step


def shaped(step: Node, diagnostics: Diagnostics, data: DataShape | None) -> Node | None:
    """Return None after reporting why the sections cannot be completed, or if only `data` is lacking."""

    def with_space(step: Node) -> Node:
        component, section = network_space(step), step["search_space"]
        space = build(component, section, diagnostics, elsewhere=OWN_KEYS) if component else None
        return space.spelt_into(step, data) if space else step

    errors, algorithm = diagnostics.error_count, built_in_algorithm(step)
    with diagnostics.blaming(step["search_space"] if step["search_space"].given else step["search_algorithm"]):
        try:
            step = algorithm.shaped(step, with_space, data) if algorithm else with_space(step)
        except NeedsData:
            return None
    return step if diagnostics.error_count == errors else None


def network_space(step: Node) -> type[NetworkSpace] | None:
    name = step["search_space"]["type"]
    if name.given and ClassFactory.is_exists(ClassType.SEARCHSPACE, name.as_text):
        component = ClassFactory.get_cls(ClassType.SEARCHSPACE, name.as_text)
        return component if inspect.isclass(component) and issubclass(component, NetworkSpace) else None
    return None
