"""The step that searches."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vega.config.findings import Findings, nearest, suggestion
from vega.config.node import Node
from vega.errors import RunFailed
from vega.report.ranking import pareto_front
from vega.report.records import TrialRecord
from vega.report.vega_record import vega_fields
from vega.search.algorithms import Algorithm
from vega.search.problem import SearchProblem
from vega.search.space import Sample
from vega.search.strategy import Strategy
from vega.steps.base import PipeStep
from vega.steps.context import CheckContext, StepContext
from vega.steps.execution import run_trials
from vega.steps.failures import require_success
from vega.steps.inputs import check_files, check_inputs, going_on_from, going_on_from_best, section_with_files
from vega.steps.quota import Limits, Screen
from vega.steps.search_setup import SearchSetup, fill_outlook, read_objectives, read_search
from vega.steps.starting_points import check_warm_start, with_earlier
from vega.steps.trial_check import SECTIONS, check_sections, check_trials
from vega.steps.trial_folders import clean_search
from vega.steps.work import Work
from vega.trainer.job import Role
from vega.trainer.plan import TrialPlan
from vega.trainer.planning import plan_metrics_only
from vega.trainer.recipe import MODEL_KEYS, ROUTED_PREFIXES, Candidate


class SearchPipeStep(PipeStep):
    """Try hyperparameters and networks, and hand on the best: one, or with several objectives the Pareto front."""

    _has_a_trainer = True

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)

    def do(self) -> None:
        context = self._context
        front = publish_front(context, run_trials(self._work(context, {})))
        if context.general.clean_worker_dir and context.reports.folder:
            clean_search(context.reports.folder, context.name, [trial.id for trial in front])

    @classmethod
    def _work(cls, context: StepContext, arguments: Mapping[str, Any]) -> Work:
        (context, section), outlook = going_on_from_best(context, section_with_files(context)), context.outlook
        screen = Screen(context.quota, section, {})
        return Work(
            context=context,
            section=section,
            role=Role.SEARCH,
            strategy=lambda: strategy_for(context, screen),
            choose=lambda trials: pareto_front(trials, outlook.objectives, outlook.constraints),
            limits=lambda: Limits.of(context.quota, context.name, outlook),
            has_own_count=_setup_of(context).has_own_count,
            users_strategy=not isinstance(_setup_of(context).algorithm, Algorithm),
        )

    @classmethod
    def _check(cls, context: CheckContext) -> None:
        findings, outlook = context.findings, context.outlook
        check_sections(context, ["search_algorithm", "search_space", *SECTIONS])
        inputs = check_inputs(context)
        section, network_known = check_files(context)
        if inputs and not section["model"]["model_desc"].given:
            section, network_known = going_on_from(section, inputs[0]), network_known and inputs[0].desc is not None
        setup, space, declared = read_search(section, findings)
        built_in = setup is not None and isinstance(setup.algorithm, Algorithm)
        if not built_in and not section["model"]["model_desc"].given:
            network_known = False  # a user's algorithm may propose whole descriptions
        if any(key.startswith("network.") for key in declared.keys() - (space.parameters if space else {}).keys()):
            network_known = False  # one of its parameters is broken, and is reported as that
        probes: list[Sample] = space.probes() if space else [{}]
        candidates = [
            Candidate(hps=_located(probe, declared), desc=Node() if network_known else None) for probe in probes
        ]
        plan = check_trials(context, section, candidates, Role.SEARCH, sampled=True)
        outlook.objectives = read_objectives(section, plan or plan_metrics_only(section), findings)
        if plan and plan.metrics():  # the training loop, which reads three prefixes
            _check_prefixes(declared, findings, others_may_read=plan.runs_users_code or not built_in)
        outlook.epochs = None if "trainer.epochs" in declared else plan.settings.epochs if plan else 1
        if setup:
            fill_outlook(section, setup, outlook, findings)
            if setup.warm_start:
                check_warm_start(setup.warm_start, section["search_algorithm"]["warm_start"], setup.space, context)
        if setup and plan:
            _check_quota(context, section, setup, plan, measurable=network_known and built_in)


def _setup_of(context: StepContext) -> SearchSetup:
    assert context.outlook.search is not None
    return context.outlook.search


def strategy_for(context: StepContext, screen: Screen | None = None) -> Strategy:
    setup = _setup_of(context).within(context.allotment)
    objectives, folder = context.outlook.objectives, context.reports.folder
    problem = SearchProblem(
        space=setup.space,
        objectives=objectives,
        seed=context.seed,
        epochs=context.outlook.epochs,
        most_epochs=context.allotment.epochs,
        constraints=setup.constraints,
        initial=setup.initial,
        warn=context.progress.warning,
    )
    problem = replace(problem, admits=screen.admits) if screen else problem
    if setup.warm_start:
        problem = with_earlier(problem, setup.warm_start.trials(context.reports))
    return setup.strategy(problem, lambda trial: vega_fields(context.name, trial, objectives, folder))


def publish_front(context: StepContext, trials: list[TrialRecord]) -> list[TrialRecord]:
    require_success(trials, of_all=False)
    if not (front := pareto_front(trials, context.outlook.objectives, context.outlook.constraints)):
        wanted = " and ".join(context.outlook.constraints)
        raise RunFailed(f"none of {len(trials)} trials finished" + (f" with {wanted}" if wanted else ""))
    context.reports.publish(context.name, front)
    return front


def _check_quota(context: CheckContext, section: Node, setup: SearchSetup, plan: TrialPlan, measurable: bool) -> None:
    node, findings, outlook = context.general.quota, context.findings, context.outlook
    quota = context.quota
    outlook.quota = [*(bound.text for bound in quota.bounds), *["model_valid"] * quota.model_valid] or None
    outlook.limits = [quota.hours.get(context.name), quota.trials.get(context.name), list(quota.target or ())]
    named = [(bound.name, section["search_algorithm"]["constraints"]) for bound in setup.constraints]
    named += [(quota.target[0], node["target"]["type"])] if quota.target else []
    outlook.limited = [name for name, _ in named]
    for name, place in named:
        if not plan.runs_users_code and name not in plan.metrics():
            findings.error(place, f"the trainer gives no '{name}'{suggestion(name, plan.metrics())}")
    if quota.screens_networks and not plan.metrics():
        findings.error(
            node, f"step '{context.name}' has a function trainer, whose network cannot be measured beforehand"
        )
    elif quota.screens_networks and measurable and context.reads_data and not findings.error_count:
        with findings.blaming(node):
            Screen(quota, section, context.cache).require_any(setup.space)


def _check_prefixes(declared: dict[str, Node], findings: Findings, others_may_read: bool) -> None:
    for key, entry in declared.items():
        prefix = "trainer" if key in MODEL_KEYS else key.partition(".")[0]
        guess = nearest("network" if prefix == "model" else prefix, ROUTED_PREFIXES) if "." in key else None
        if guess and guess != prefix:
            findings.error(entry["key"], f"nothing reads '{prefix}'; did you mean '{guess}'?")
        elif not guess and not others_may_read:
            findings.warn(entry["key"], f"nothing reads '{key}'; keys start with network., trainer. or dataset.")


def _located(sample: Sample, declared: dict[str, Node]) -> dict[str, Node]:
    """Give each sampled value the line of its hyperparameter, and its key as the path."""
    return {
        key: Node.of(value, replace(declared[key].origin, path=f"{declared[key].origin.path} ({key})"))
        for key, value in sample.items()
    }
