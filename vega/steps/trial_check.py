"""Checking the trials that a step may run.

Which metrics a step ranks its trials by, and in which direction, which is known or asked for but never assumed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from vega.config.diagnostics import Diagnostics, nearest, suggestion
from vega.config.node import Node, typed
from vega.execution.context import UNKNOWN_MODEL, CheckContext
from vega.execution.placement import require_possible
from vega.report.ranking import DeclaredDirections, known_direction
from vega.report.records import Direction, Objectives
from vega.trainer.job import Role
from vega.trainer.plan import TrialPlan
from vega.trainer.planning import plan_trial
from vega.trainer.trial_config import MODEL_KEYS, ROUTED_PREFIXES, Candidate, resolve

_SPELLINGS: dict[str, Direction] = {
    **dict.fromkeys(["min", "minimize", "minimise"], "min"),
    **dict.fromkeys(["max", "maximize", "maximise"], "max"),
}
_VERBS = {"min": "minimised", "max": "maximised"}
SECTIONS = ("pipe_step", "dataset", "model", "trainer", "evaluator")


@dataclass(frozen=True)
class _Directions:
    """Everything but `objective_keys` that can say which way a step's metric goes."""

    diagnostics: Diagnostics
    declared: DeclaredDirections  # by the step's metrics and its `perfs_cmp_mode`
    stored: Mapping[str, Direction] | None = None  # by the task that is being resumed
    upstream: Mapping[str, Direction] = field(default_factory=dict)  # by the steps that its models come from

    def find(self, name: str, place: Node) -> Direction | None:
        if declared := self.declared.get(name):
            return declared
        found, stored = self.upstream.get(name) or known_direction(name), (self.stored or {}).get(name)
        if stored and found and stored != found:  # the trials so far were proposed, stopped and chosen that way
            self.diagnostics.warn(
                place,
                f"this task began with '{name}' being {_VERBS[stored]}, and goes on so. To have it {_VERBS[found]}, "
                "run the step afresh with --from-step",
            )
        return stored or found

    def require(self, name: str, place: Node, remedy: str) -> Direction:
        if (found := self.find(name, place)) is None:
            self.diagnostics.error(place, f"it is not known whether a lower or a higher '{name}' is better; {remedy}")
        return found or "max"  # the error stops the run, and the check goes on to find further mistakes


def _directions(context: CheckContext, plan: TrialPlan | None) -> _Directions:
    declared: DeclaredDirections = dict(plan.metrics()) if plan else {}
    if mode := getattr(plan and plan.settings, "perfs_cmp_mode", None):
        chosen = getattr(plan and plan.settings, "perfs_cmp_key", None) or next(iter(declared), "")
        declared[chosen] = declared.get(chosen) or mode
    upstream = {name: way for step in reversed(context.info.upstream) for name, way in step.objectives.items()}
    return _Directions(context.diagnostics, declared, context.stored_objectives, upstream)


def search_objectives(context: CheckContext, section: Node, plan: TrialPlan | None) -> Objectives:
    """Return the objectives of a search step."""
    directions = _directions(context, plan)
    objectives = _read_keys(section, plan, directions)
    _check_best_epoch(section, plan, directions, objectives)
    return objectives


def function_objectives(section: Node, diagnostics: Diagnostics) -> Objectives:
    """Return the objectives of a search that has no trainer."""
    return _read_keys(section, None, _Directions(diagnostics, {}))


def main_objective(context: CheckContext, plan: TrialPlan | None) -> Objectives:
    """Return what a step that does not search ranks its models by: the main validation metric, never a test metric."""
    metrics = plan.metrics() if plan else {}
    if "loss" not in metrics:
        return {}
    name, directions = next(iter(metrics)), _directions(context, plan)
    remedy = "give its class an `objective` of 'MIN' or 'MAX', or set trainer.perfs_cmp_mode"
    objectives = {name: directions.require(name, typed(context.section["trainer"])["metric"], remedy)}
    _check_best_epoch(context.section, plan, directions, objectives)
    return objectives


def target_direction(context: CheckContext, plan: TrialPlan, name: str) -> Direction:
    """Return the direction of the metric that the quota's target names."""
    place, directions = context.general.quota["target"], _directions(context, plan)
    found = context.quota.target_mode or context.info.objectives.get(name) or directions.find(name, place)
    if found is None and context.stored_objectives is not None:
        return "max"  # a stored task does not record it, and could only begin without a mode while this was assumed
    return found or directions.require(name, place, "add `mode: min` or `mode: max` here")


def _read_keys(section: Node, plan: TrialPlan | None, directions: _Directions) -> Objectives:
    node, diagnostics = typed(section["search_algorithm"])["objective_keys"], directions.diagnostics
    known = plan.metrics() if plan else {}
    named = node.entries or {item.as_text: item for item in node.items if not item.is_mapping}
    if node.given and (not named or len(named) != len(node.entries or node.items)):
        diagnostics.error(node, "needs a name, a list of different names, or a mapping such as {loss: min}")
    objectives: Objectives = {}
    for name, item in (named or {"accuracy" if "accuracy" in known or not known else next(iter(known)): node}).items():
        way = _SPELLINGS.get(item.as_text.lower()) if node.entries else None
        if node.entries and way is None:
            diagnostics.error(item, f"expected min or max, got {item.as_text!r}")
        elif known and name.startswith("test_"):
            diagnostics.error(item, f"a search never sees the test split; use '{name.removeprefix('test_')}'")
        elif plan and known and name not in known and (not plan.runs_users_code or nearest(name, known, edits=1)):
            diagnostics.error(item, f"the trainer gives no '{name}'{suggestion(name, known)}")
        elif way is None:
            way = directions.require(name, item, f"write objective_keys: {{{name}: min}} or {{{name}: max}}")
        objectives[name] = way or "max"
    return objectives


def _check_best_epoch(section: Node, plan: TrialPlan | None, directions: _Directions, objectives: Objectives) -> None:
    """The metric that picks the best epoch needs a direction too, which a trial would miss only after an epoch."""
    name = getattr(plan and plan.settings, "perfs_cmp_key", None)
    if name in directions.declared and name not in objectives:
        own = _Directions(directions.diagnostics, directions.declared)
        own.require(name, typed(section["trainer"])["perfs_cmp_key"], "set trainer.perfs_cmp_mode to min or max")


def check_trials(
    context: CheckContext, section: Node, candidates: Sequence[Candidate], role: Role, sampled: bool
) -> TrialPlan | None:
    """Check each candidate, fill in the outlook, and return one of the plans.

    If the candidates are only `sampled`, a network that does not fit the data is an error only when none fits.
    """
    diagnostics, info = context.diagnostics, context.info
    info.runs_trials = True
    first_plan, handed_on, misfits = None, [], Diagnostics()
    for candidate in candidates:
        plan = None
        with diagnostics.blaming(section):
            trial_config = resolve(section, candidate, role)
            plan = plan_trial(trial_config, diagnostics)
        if plan is None:
            continue
        first_plan = first_plan or plan
        info.usable_gpus = plan.usable_gpus()
        if plan.distribution and plan.distribution not in info.distributions:
            info.distributions.append(plan.distribution)
            with diagnostics.blaming(trial_config.section["trainer"]["distributed"]):
                if context.reads_data:  # `vega check` may be run on another machine
                    require_possible(plan.distribution, context.general)
        trained_on, preprocessing = None, {}
        if context.reads_data:
            dry_run = plan.try_on_data(diagnostics, context.cache)
            info.samples = info.samples or dry_run.samples
            for name, digest in dry_run.digests.items():  # the cells of a sweep may each read other data
                if digest not in (seen := info.digests.setdefault(name, digest)) and role is Role.SWEEP:
                    info.digests[name] = f"{seen} {digest}"
            for problem in dry_run.misfits.problems:
                misfits.add(problem)
            if dry_run.misfits.error_count:
                continue
            trained_on, preprocessing = dry_run.data_shape, dry_run.preprocessing
        handed_on.append(
            Candidate(hps=candidate.hps, desc=trial_config.desc, trained_on=trained_on, preprocessing=preprocessing)
        )
    for problem in misfits.problems:
        some_fit = sampled and handed_on
        diagnostics.add(
            replace(problem, severity="warning", message=f"some samples will fail: {problem.message}")
            if some_fit
            else problem
        )
    info.candidates = handed_on or [UNKNOWN_MODEL]
    return first_plan


def check_keys(keys: Mapping[str, Node], diagnostics: Diagnostics, unread: Callable[[Node, str], None] | None) -> None:
    """Report hyperparameters with a misspelt prefix, and to `unread` any others that the training loop leaves alone."""
    for key, node in keys.items():
        if key in MODEL_KEYS or (prefix := key.partition(".")[0]) in ROUTED_PREFIXES:
            continue
        guess = nearest("network" if prefix == "model" else prefix, ROUTED_PREFIXES)
        if guess and (unread or "." in key):
            diagnostics.error(node, f"nothing reads '{prefix}'; did you mean '{guess}'?")
        elif unread:
            unread(node, f"nothing reads '{key}'; keys start with network., trainer. or dataset.")


def check_sections(context: CheckContext, known: Sequence[str]) -> None:
    for key, child in context.section.without(*known).entries.items():
        if key in ("search_algorithm", "search_space"):
            context.diagnostics.warn(child, "only a SearchPipeStep reads this")
        else:
            context.diagnostics.unknown_key(child, key, known)
