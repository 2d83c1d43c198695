"""Reads a step's `search_algorithm` and `search_space` sections into a `SearchSetup`, which makes strategies.

A built-in algorithm or space may first rewrite the step's sections: see `translated` and `shaped`.
"""

import inspect
import math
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
from vega.config.limits import Bound, parse_bound, split_clauses
from vega.config.node import Node, flatten, typed
from vega.config.reader import parse_scalar
from vega.errors import InputError, SettingError
from vega.networks.layers import DataShape
from vega.registry import ClassFactory, ClassType
from vega.report.ranking import costs, pareto_front
from vega.report.records import BudgetedCounts, Metrics, Objectives, Status, TrialRecord
from vega.report.server import ReportServer
from vega.search.algorithms import Algorithm, algorithm_class, build_algorithm
from vega.search.evolution import best_trials
from vega.search.plugin import AsRecord, PluginStrategy, SearchAlgorithm, SearchSpace, space_method
from vega.search.scheduler import FullLength
from vega.search.searcher import RandomSearcher
from vega.search.space import OWN_KEYS, NeedsData, NetworkSpace, Sample, Space
from vega.search.space_reader import SpaceReader
from vega.search.strategy import SearchProblem, Strategy

DEFAULT_ALGORITHM = "AutoSearch"
_SHARED_KEYS = ("type", "objective_keys", "trials", "policy", "codec", "constraints")
_BUILT_IN_KEYS = ("scheduler", "initial", "warm_start", "screen", "hand_on")  # a plug-in may mean its own by these
_COUNT_KEYS = {"trials", "num_sample", "num_samples", "total_epochs", "num_generation"}
_MOST_REPEATED = 5  # of an earlier search's best trials
_ENDLESS = 10**9
_PluginMaker = Callable[[SearchSpace], Any]  # creates a user's algorithm, which follows Vega's protocol


@dataclass(frozen=True, kw_only=True)
class WarmStart:
    """The keys of `warm_start`, which name an earlier search whose trials this one learns from."""

    task: str | None = None  # by default this task
    step: str | None = None  # by default the other task's last search

    def __post_init__(self) -> None:
        if not (self.task or self.step):
            raise SettingError("task", "name another task's folder, or in 'step' an earlier step of this one")

    def trials(self, own: ReportServer | None, space: Space, objectives: Objectives) -> tuple[list[TrialRecord], int]:
        """Return that search's trials which lie in this space and have the objectives, and how many it has in all."""
        if self.task is None:
            trials = list(own.store.trials(self.step or "")) if own else []
        else:
            with ReportServer(Path(self.task)) as reports:
                searches = [step.name for step in reports.store.steps() if step.searches]
                if (name := self.step or next(reversed(searches), "")) not in searches:
                    raise SettingError("step", f"{self.task} has no search '{name}'{suggestion(name, searches)}")
                trials = list(reports.store.trials(name))
        finished = (t for t in trials if t.status is Status.FINISHED and costs(t.performance, objectives))
        projected = (replace(t, hps={k: v for k, v in t.hps.items() if k in space.parameters}) for t in finished)
        return [trial for trial in projected if space.contains(trial.hps)], len(trials)

    def applied(self, problem: SearchProblem, own: ReportServer) -> SearchProblem:
        """Return the problem warm-started with the earlier trials. The best run again first, to have their models."""
        usable = self.trials(own, problem.space, problem.objectives)[0]
        admitted = (trial for trial in usable if problem.admits(trial.hps, None))
        front = pareto_front(admitted, problem.objectives, [bound.text for bound in problem.constraints])
        best = [trial.hps for trial in front[:_MOST_REPEATED]]
        return replace(problem, initial=[*problem.initial, *best], earlier=[t for t in usable if t.hps not in best])


@dataclass(frozen=True)
class Shortlist:
    """The outcome of screening: the samples to try first, how many were scored, and how long that took."""

    samples: Sequence[Sample]  # best first
    screened: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class ScreenSettings:
    """The keys of `screen`, which ranks many untrained networks by cheap scores so that the best are tried first."""

    # With several scores, their ranks are added up.
    by: str | Annotated[list[str], Field(min_length=1)] = field(default_factory=lambda: ["naswot", "synflow"])
    candidates: Annotated[int, Field(ge=2, le=100_000)] = 200
    keep: Count | None = None  # by default a tenth

    def __post_init__(self) -> None:
        if (self.keep or 0) > self.candidates:
            raise SettingError("keep", f"is more than the {self.candidates} candidates")

    @property
    def names(self) -> list[str]:
        """The names of the scores, always as a list."""
        return [self.by] if isinstance(self.by, str) else self.by

    def shortlist(
        self, problem: SearchProblem, measure: Callable[[Sample, set[str]], Metrics | str], seconds: float
    ) -> Shortlist:
        """Rank random samples for at most `seconds`, and return the best. `measure` gives scores or an error text."""
        begun, searcher = time.monotonic(), RandomSearcher(replace(problem, initial=()))
        samples: list[Sample] = []
        scores = []
        reason = "the space has none within the quota"
        for number in range(self.candidates):
            if len(samples) > 1 and time.monotonic() - begun > seconds:
                break
            if (sample := searcher.suggest(problem.rng("screen", number))) is None:
                break
            searcher.add_trial(number, sample)
            if isinstance(found := measure(sample, set(self.names)), str):
                reason = found
            else:
                samples.append(sample)
                scores.append([found[name] for name in self.names])
        if not samples:
            raise InputError(f"no network could be screened: {reason}")
        ranks = (-np.array(scores, float)).argsort(0, kind="stable").argsort(0).sum(1)
        best = ranks.argsort(kind="stable")[: self.keep or math.ceil((number + 1) / 10)]
        return Shortlist([samples[index] for index in best], len(samples), time.monotonic() - begun)


@dataclass(frozen=True, kw_only=True)
class SearchSetup:
    """A step's `search_algorithm` and `search_space` sections, parsed and checked, from which strategies are made."""

    space: Space
    space_section: Node
    algorithm: Algorithm | _PluginMaker
    trials: int | None
    scheduler: FullLength | None
    constraints: list[Bound]
    initial: list[Sample]
    warm_start: WarmStart | None
    has_own_count: bool  # false if it can go on for as long as a budget allows
    screen: ScreenSettings | None
    hand_on: int | None  # how many models; None for the Pareto front

    @property
    def built_in(self) -> Algorithm | None:
        """The algorithm, unless it is a plug-in that follows Vega's protocol."""
        return self.algorithm if isinstance(self.algorithm, Algorithm) else None

    @property
    def constraint_texts(self) -> list[str]:
        """The constraints as the file writes them, which is how records store them."""
        return [bound.text for bound in self.constraints]

    def choose(self, trials: Sequence[TrialRecord], objectives: Objectives) -> list[TrialRecord]:
        """Return the trials to hand on, best first."""
        if self.hand_on is None:
            return (self.built_in.choose if self.built_in else pareto_front)(trials, objectives, self.constraint_texts)
        return best_trials(trials, objectives, self.constraint_texts, self.hand_on)

    def within(self, counts: BudgetedCounts) -> "SearchSetup":
        """Return the setup with the number of trials that a budget has set."""
        trials = _ENDLESS if counts.endless and not self.has_own_count else counts.trials
        return replace(self, algorithm=replace(self.built_in, trials=trials)) if trials and self.built_in else self

    def strategy(self, problem: SearchProblem, as_record: AsRecord) -> Strategy:
        """Return a fresh strategy. Only one for a plug-in in Vega's protocol uses `as_record`."""
        if isinstance(algorithm := self.algorithm, Algorithm):
            return algorithm.strategy(problem, self.scheduler)
        section = self.space_section
        return PluginStrategy(problem, lambda: algorithm(SearchSpace(section.plain())), self.trials, as_record)


def read_search(step: Node, diagnostics: Diagnostics) -> tuple[SearchSetup | None, Space | None, dict[str, Node]]:
    """Parse a step's search. Return its setup (None after a mistake), its space, and each hyperparameter's entry."""
    section, errors = typed(step["search_algorithm"]), diagnostics.error_count
    component = find_component(ClassType.SEARCH_ALGORITHM, section, diagnostics, default=DEFAULT_ALGORITHM)
    built_in = algorithm_class(component)
    space_section, reader = _space_section(step["search_space"], diagnostics), SpaceReader(diagnostics)
    space: Space | None = Space({})
    # A user's algorithm may read a section of its own making, and a compression has no space until its model is known.
    if (built_in and not built_in.inherits_weights) or "hyperparameters" in space_section:
        others = tuple(key for key in space_section.entries if not nearest(key, ["condition", "forbidden"]))
        space = reader.read(space_section, elsewhere=() if built_in else others)
    algorithm: Algorithm | _PluginMaker | None = None
    if built_in:
        elsewhere = ["type", "objective_keys", "constraints", *_BUILT_IN_KEYS]
        algorithm = build_algorithm(component, section, diagnostics, elsewhere=elsewhere)
    elif component is not None:
        algorithm = _plugin_maker(component, section, diagnostics)
    shared = section if built_in else section.without(*_BUILT_IN_KEYS)
    counts = bind(_Counts, shared, diagnostics, elsewhere=shared.entries)
    scheduler = _read_scheduler(shared["scheduler"], diagnostics)
    constraints = _read_constraints(shared["constraints"], diagnostics)
    is_sound = diagnostics.error_count == errors
    initial = _read_initial(shared["initial"], space, diagnostics) if space and is_sound else []
    warm_start = _read_warm_start(shared["warm_start"], diagnostics)
    screen = _read_screen(shared["screen"], diagnostics)
    if diagnostics.error_count > errors or space is None or algorithm is None:
        return None, space, reader.entries
    is_counted = any(part[key].given for part in (section, section["policy"]) for key in _COUNT_KEYS)
    setup = SearchSetup(
        space=space,
        space_section=space_section,
        algorithm=algorithm,
        trials=counts.get("trials"),
        scheduler=scheduler,
        constraints=constraints,
        initial=initial,
        warm_start=warm_start,
        has_own_count=is_counted or not (isinstance(algorithm, Algorithm) and algorithm.can_add_trials),
        screen=screen,
        hand_on=counts.get("hand_on") or (algorithm.default_hand_on() if isinstance(algorithm, Algorithm) else None),
    )
    return setup, space, reader.entries


def built_in_algorithm(step: Node) -> Algorithm | None:
    """Return a step's algorithm if it is built in. Its mistakes are left for `read_search` to report."""
    section, ignored = typed(step["search_algorithm"]), Diagnostics()
    component = find_component(ClassType.SEARCH_ALGORITHM, section, ignored, default=DEFAULT_ALGORITHM)
    return build_algorithm(component, section, ignored, elsewhere=section.entries)


def network_space(step: Node) -> type[NetworkSpace] | None:
    """Return the class of a step's search space, if it is a space of networks such as `ResNetSpace`."""
    name = step["search_space"]["type"]
    if name.given and ClassFactory.is_exists(ClassType.SEARCHSPACE, name.as_text):
        component = ClassFactory.get_cls(ClassType.SEARCHSPACE, name.as_text)
        return component if inspect.isclass(component) and issubclass(component, NetworkSpace) else None
    return None


def translated(step: Node) -> Node:
    """Return a search step with Vega's layout of settings converted to ours, and its space's default network set."""
    if "search_space" in step:
        step = step.with_entries({"search_space": typed(step["search_space"])})
    names_a_network = any(step["model"][key].given for key in ("model_desc", "model_desc_file", "models_folder"))
    if (space := network_space(step)) and space.networks and not names_a_network:
        step = step.with_path("model.model_desc.type", Node(space.networks[0], step["search_space"].origin))
    algorithm = built_in_algorithm(step)
    return algorithm.translated(step) if algorithm else step


def shaped(step: Node, diagnostics: Diagnostics, data: DataShape | None) -> Node | None:
    """Return a search step with a built-in space expanded into hyperparameters, and its algorithm's settings added.

    It returns None after reporting why that cannot be done, or silently if only `data` is lacking.
    """

    def with_space(step: Node) -> Node:
        component, section = network_space(step), step["search_space"]
        space = build(component, section, diagnostics, elsewhere=OWN_KEYS) if component else None
        return space.expanded_into(step, data) if space else step

    errors, algorithm = diagnostics.error_count, built_in_algorithm(step)
    with diagnostics.blaming(step["search_space"] if step["search_space"].given else step["search_algorithm"]):
        try:
            step = algorithm.shaped(step, with_space, data) if algorithm else with_space(step)
        except NeedsData:
            return None
    return step if diagnostics.error_count == errors else None


@dataclass(frozen=True, kw_only=True)
class _Counts:
    """The keys of `search_algorithm` that say how many trials run, and how many are handed on."""

    trials: Count | None = None
    hand_on: Count | None = None


def _read_scheduler(node: Node, diagnostics: Diagnostics) -> FullLength | None:
    component = find_component(ClassType.SCHEDULER, node, diagnostics) if node.given else None
    return build(component, typed(node), diagnostics, elsewhere=["type"]) if component else None


def _read_constraints(node: Node, diagnostics: Diagnostics) -> list[Bound]:
    bounds: list[Bound] = []
    for item in node.items:
        with diagnostics.blaming(item):
            bounds += map(parse_bound, split_clauses(item.as_text))
    return bounds


def _read_initial(node: Node, space: Space, diagnostics: Diagnostics) -> list[Sample]:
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


def _read_warm_start(node: Node, diagnostics: Diagnostics) -> WarmStart | None:
    section = Node({"task": node}, node.origin) if isinstance(node.value, str) else node
    return build(WarmStart, section, diagnostics) if node.given else None


def _read_screen(node: Node, diagnostics: Diagnostics) -> ScreenSettings | None:
    if not node.given or node.value is False:
        return None
    short = Node({} if node.value is True else {"by": node}, node.origin)
    return build(ScreenSettings, node if node.is_mapping else short, diagnostics)


def _space_section(section: Node, diagnostics: Diagnostics) -> Node:
    """Return the section, or the one that a user's class of search space makes of it."""
    if section["type"].as_text.lower() in ("none", "searchspace"):
        return section
    maker = find_component(ClassType.SEARCHSPACE, section, diagnostics)
    if maker is not None and hasattr(maker, "get_space"):
        with diagnostics.blaming(section):
            return Node.of(space_method(maker, "get_space")(SearchSpace(section.plain())), section.origin)
    elif maker is not None:
        diagnostics.error(section["type"], "a search space must define get_space()")
    return section


def _plugin_maker(component: Callable[..., object], section: Node, diagnostics: Diagnostics) -> _PluginMaker:
    if not hasattr(component, "search"):
        diagnostics.error(section["type"], "a search algorithm must define search() and is_completed")
    if section["codec"].given and inspect.isclass(component) and issubclass(component, SearchAlgorithm):
        find_component(ClassType.CODEC, section["codec"], diagnostics)
    signature = signature_of(component)
    # Its first parameter takes the space, unless the file gives it a value.
    supplied = [name for name in list(signature.options)[:1] if "space" in name or name not in section]
    declared = [*_SHARED_KEYS, *private_config(getattr(component, "config", None))]
    arguments = bind(component, section, diagnostics, supplied=supplied, elsewhere=declared)
    if not supplied and signature.takes_any_keyword:
        supplied = ["search_space"]
    return lambda space: component(**dict.fromkeys(supplied, space), **arguments)
