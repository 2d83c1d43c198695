"""The checks that all steps with trials share: whether the trials can run, and which metrics rank them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from vega.config.diagnostics import Diagnostics, nearest, suggestion
from vega.config.node import Node, typed
from vega.execution.context import UNKNOWN_MODEL, CheckContext, DataInfo, InputInfo, QuotaTarget, StepInfo, TrialNeeds
from vega.execution.placement import require_possible
from vega.report.ranking import known_direction
from vega.report.records import Direction, Objectives
from vega.trainer.job import Role
from vega.trainer.plan import TrialPlan
from vega.trainer.planning import plan_trial
from vega.trainer.trial_config import MODEL_KEYS, ROUTED_PREFIXES, Candidate, resolve

SECTIONS = ("pipe_step", "dataset", "model", "trainer", "evaluator")
_SPELLINGS: dict[str, Direction] = {
    **dict.fromkeys(["min", "minimize", "minimise"], "min"),
    **dict.fromkeys(["max", "maximize", "maximise"], "max"),
}
_VERBS = {"min": "minimized", "max": "maximized"}


@dataclass(frozen=True)
class CheckedTrials:
    """The findings from checking a step's candidate trials: their hardware needs, data and output models."""

    plan: TrialPlan | None = None  # of the first trial that could be planned
    needs: TrialNeeds = field(default_factory=TrialNeeds)
    data: DataInfo = field(default_factory=DataInfo)
    outputs: Sequence[Candidate] = (UNKNOWN_MODEL,)

    def step_info(self, section: Node, inputs: InputInfo) -> StepInfo:
        """Return these findings as the step's `StepInfo`, to which the caller adds the objectives."""
        return StepInfo(section=section, inputs=inputs, data=self.data, trials=self.needs, outputs=self.outputs)


def check_trials(
    context: CheckContext,
    section: Node,
    candidates: Sequence[Candidate],
    role: Role,
    sampled: bool,
    after: CheckedTrials = CheckedTrials(),
) -> CheckedTrials:
    """Check each candidate's settings, with a dry run on the data. `after` is an earlier check of the step to add to.

    If the candidates are only `sampled`, a network that does not fit the data is an error only when none fits.
    """
    diagnostics, misfits = context.diagnostics, Diagnostics()
    usable_gpus, distributions = after.needs.usable_gpus, list(after.needs.distributions)
    samples, digests = after.data.samples, dict(after.data.digests)
    first_plan, outputs = None, []
    for candidate in candidates:
        plan = None
        with diagnostics.blaming(section):
            trial_config = resolve(section, candidate, role)
            plan = plan_trial(trial_config, diagnostics)
        if plan is None:
            continue
        first_plan, usable_gpus = first_plan or plan, plan.usable_gpus()
        if plan.distribution and plan.distribution not in distributions:
            distributions.append(plan.distribution)
            with diagnostics.blaming(trial_config.section["trainer"]["distributed"]):
                if context.reads_data:  # `vega check` may be run on another machine
                    require_possible(plan.distribution, context.general)
        output = Candidate(hps=candidate.hps, desc=trial_config.desc)
        if context.reads_data:
            dry_run = plan.try_on_data(diagnostics, context.cache)
            samples = samples or dry_run.samples
            for name, digest in dry_run.digests.items():  # the cells of a sweep may each read other data
                if digest not in digests.setdefault(name, digest) and role is Role.SWEEP:
                    digests[name] += f" {digest}"
            for problem in dry_run.misfits.problems:
                misfits.add(problem)
            if dry_run.misfits.error_count:
                continue
            output = replace(output, trained_on=dry_run.data_shape, preprocessing=dry_run.preprocessing)
            output = replace(output, lineage=dry_run.lineage)
        outputs.append(output)
    for problem in misfits.problems:
        warning = replace(problem, severity="warning", message=f"some samples will fail: {problem.message}")
        diagnostics.add(warning if sampled and outputs else problem)
    needs = TrialNeeds(usable_gpus=usable_gpus, distributions=distributions)
    data = DataInfo(samples=samples, digests=digests, facts=context.cache.data_facts)
    return CheckedTrials(first_plan, needs, data, outputs or [UNKNOWN_MODEL])


def check_keys(keys: Mapping[str, Node], diagnostics: Diagnostics, unread: Callable[[Node, str], None] | None) -> None:
    """Report hyperparameters with a misspelled prefix, and pass to `unread` others that the trainer would ignore."""
    for key, node in keys.items():
        if key in MODEL_KEYS or (prefix := key.partition(".")[0]) in ROUTED_PREFIXES:
            continue
        guess = nearest("network" if prefix == "model" else prefix, ROUTED_PREFIXES)
        if guess and (unread or "." in key):
            diagnostics.error(node, f"nothing reads '{prefix}'; did you mean '{guess}'?")
        elif unread:
            unread(node, f"nothing reads '{key}'; keys start with network., trainer. or dataset.")


def check_sections(context: CheckContext, known: Sequence[str]) -> None:
    """Report each section of a step that is not one of those which its type reads."""
    for key, child in context.section.without(*known).entries.items():
        if key in ("search_algorithm", "search_space"):
            context.diagnostics.warn(child, "only a SearchPipeStep reads this")
        else:
            context.diagnostics.unknown_key(child, key, known)


@dataclass(frozen=True)
class Directions:
    """Finds a step's objectives, and whether each is minimized or maximized. That is known or asked, never assumed."""

    diagnostics: Diagnostics
    plan: TrialPlan | None = None
    stored: Mapping[str, Direction] = field(default_factory=dict)  # by the task that is being resumed
    upstream: Mapping[str, Direction] = field(default_factory=dict)  # by the steps that its models come from

    @classmethod
    def of(cls, context: CheckContext, inputs: InputInfo, plan: TrialPlan | None) -> "Directions":
        """Gather the sources of each metric's direction (min or max) for a step, besides its `objective_keys`."""
        upstream = {name: way for step in reversed(inputs.upstream) for name, way in step.objectives.items()}
        return cls(context.diagnostics, plan, context.stored_objectives or {}, upstream)

    def search_objectives(self, section: Node) -> Objectives:
        """Return what a search ranks its trials by: its `objective_keys`, or else the trainer's main metric."""
        node, diagnostics = typed(section["search_algorithm"])["objective_keys"], self.diagnostics
        known = self.plan.metrics() if self.plan else {}
        may_give_more = self.plan is not None and self.plan.runs_users_code
        named = node.entries or {item.as_text: item for item in node.items if not item.is_mapping}
        if node.given and (not named or len(named) != len(node.entries or node.items)):
            diagnostics.error(node, "needs a name, a list of different names, or a mapping such as {loss: min}")
        default = "accuracy" if "accuracy" in known or not known else next(iter(known))
        objectives: Objectives = {}
        for name, item in (named or {default: node}).items():
            way = _SPELLINGS.get(item.as_text.lower()) if node.entries else None
            if node.entries and way is None:
                diagnostics.error(item, f"expected min or max, got {item.as_text!r}")
            elif known and name.startswith("test_"):
                diagnostics.error(item, f"a search never sees the test split; use '{name.removeprefix('test_')}'")
            elif known and name not in known and (not may_give_more or nearest(name, known, edits=1)):
                diagnostics.error(item, f"the trainer gives no '{name}'{suggestion(name, known)}")
            elif way is None:
                way = self._require(name, item, f"write objective_keys: {{{name}: min}} or {{{name}: max}}")
            objectives[name] = way or "max"
        self._check_best_epoch(section, objectives)
        return objectives

    def main_objective(self, section: Node) -> Objectives:
        """Return the objective of a step that is not a search: its main validation metric, never a test metric."""
        if not (self.plan and (name := self.plan.main_metric())):
            return {}
        remedy = "give its class an `objective` of 'MIN' or 'MAX', or set trainer.perfs_cmp_mode"
        objectives = {name: self._require(name, typed(section["trainer"])["metric"], remedy)}
        self._check_best_epoch(section, objectives)
        return objectives

    def quota_target(self, context: CheckContext, objectives: Objectives) -> QuotaTarget | None:
        """Return the target of `general.quota` with its direction, if there is one that the trials can reach."""
        node, target = context.general.quota["target"], context.quota.target
        if target is None or not self.check_reported(name := target[0], node["type"]):
            return None
        direction = context.quota.target_mode or objectives.get(name) or self._find(name, node)
        if direction is None and context.stored_objectives is not None:
            direction = "max"  # a stored task could only have begun without a mode while this was assumed
        return QuotaTarget(*target, direction or self._require(name, node, "add `mode: min` or `mode: max` here"))

    def check_reported(self, name: str, place: Node) -> bool:
        """Tell whether the trials may give a metric, and report an error if they cannot."""
        if self.plan is None or self.plan.runs_users_code or name in self.plan.metrics():
            return True
        self.diagnostics.error(place, f"the trainer gives no '{name}'{suggestion(name, self.plan.metrics())}")
        return False

    def _find(self, name: str, place: Node) -> Direction | None:
        """Return a metric's direction, if anything settles it. `place` is where a warning about it points."""
        if declared := self._declared().get(name):
            return declared
        found, stored = self.upstream.get(name) or known_direction(name), self.stored.get(name)
        if stored and found and stored != found:  # the trials so far were proposed, stopped and chosen that way
            advice = f"To have it {_VERBS[found]}, run the step afresh with --from-step"
            message = f"this task began with '{name}' being {_VERBS[stored]}, and goes on so. {advice}"
            self.diagnostics.warn(place, message)
        return stored or found

    def _require(self, name: str, place: Node, remedy: str) -> Direction:
        """Return a metric's direction, and report an error with the `remedy` if nothing settles it."""
        if (found := self._find(name, place)) is None:
            self.diagnostics.error(place, f"it is not known whether a lower or a higher '{name}' is better; {remedy}")
        return found or "max"  # the error stops the run, and the check goes on to find further mistakes

    def _declared(self) -> Mapping[str, Direction | None]:
        """Return the directions that the step's metrics and its `perfs_cmp_mode` declare."""
        declared = dict(self.plan.metrics()) if self.plan else {}
        if mode := getattr(self.plan and self.plan.settings, "perfs_cmp_mode", None):
            chosen = self._best_epoch_metric() or next(iter(declared), "")
            declared[chosen] = declared.get(chosen) or mode
        return declared

    def _best_epoch_metric(self) -> str | None:
        return getattr(self.plan and self.plan.settings, "perfs_cmp_key", None)

    def _check_best_epoch(self, section: Node, objectives: Objectives) -> None:
        """Require a direction for `perfs_cmp_key` now, since a trial would otherwise fail after its first epoch."""
        if (name := self._best_epoch_metric()) and name in self._declared() and name not in objectives:
            own = Directions(self.diagnostics, self.plan)
            own._require(name, typed(section["trainer"])["perfs_cmp_key"], "set trainer.perfs_cmp_mode to min or max")
