"""Checking the trials that a step may run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from vega.config.findings import Findings, nearest
from vega.config.node import Node
from vega.steps.context import UNKNOWN_MODEL, CheckContext
from vega.steps.placement import require_possible
from vega.trainer.job import Role
from vega.trainer.plan import TrialPlan
from vega.trainer.planning import plan_trial
from vega.trainer.recipe import MODEL_KEYS, ROUTED_PREFIXES, Candidate, resolve

SECTIONS = ("pipe_step", "dataset", "model", "trainer", "evaluator")


def check_trials(
    context: CheckContext, section: Node, candidates: Sequence[Candidate], role: Role, sampled: bool
) -> TrialPlan | None:
    """Check each candidate, fill in the outlook, and return one of the plans.

    If the candidates are only `sampled`, a network that does not fit the data is an error only when none fits.
    """
    findings, outlook = context.findings, context.outlook
    outlook.runs_trials = True
    first_plan, handed_on, misfits = None, [], Findings()
    for candidate in candidates:
        plan = None
        with findings.blaming(section):
            recipe = resolve(section, candidate, role)
            plan = plan_trial(recipe, findings)
        if plan is None:
            continue
        first_plan = first_plan or plan
        outlook.usable_gpus = plan.usable_gpus()
        if plan.distribution and plan.distribution not in outlook.distributions:
            outlook.distributions.append(plan.distribution)
            with findings.blaming(recipe.section["trainer"]["distributed"]):
                if context.reads_data:  # `vega check` may be run on another machine
                    require_possible(plan.distribution, context.general)
        trained_on, preprocessing = None, {}
        if context.reads_data:
            rehearsal = plan.rehearse(findings, context.cache)
            outlook.samples = outlook.samples or rehearsal.samples
            for name, digest in rehearsal.digests.items():  # the cells of a sweep may each read other data
                if digest not in (seen := outlook.digests.setdefault(name, digest)) and role is Role.SWEEP:
                    outlook.digests[name] = f"{seen} {digest}"
            for problem in rehearsal.misfits.problems:
                misfits.add(problem)
            if rehearsal.misfits.error_count:
                continue
            trained_on, preprocessing = rehearsal.data_shape, rehearsal.preprocessing
        handed_on.append(
            Candidate(hps=candidate.hps, desc=recipe.desc, trained_on=trained_on, preprocessing=preprocessing)
        )
    for problem in misfits.problems:
        some_fit = sampled and handed_on
        findings.add(
            replace(problem, severity="warning", message=f"some samples will fail: {problem.message}")
            if some_fit
            else problem
        )
    outlook.candidates = handed_on or [UNKNOWN_MODEL]
    return first_plan


def check_keys(keys: Mapping[str, Node], findings: Findings, unread: Callable[[Node, str], None] | None) -> None:
    """Report hyperparameters with a misspelt prefix, and to `unread` any others that the training loop leaves alone."""
    for key, node in keys.items():
        if key in MODEL_KEYS or (prefix := key.partition(".")[0]) in ROUTED_PREFIXES:
            continue
        guess = nearest("network" if prefix == "model" else prefix, ROUTED_PREFIXES)
        if guess and (unread or "." in key):
            findings.error(node, f"nothing reads '{prefix}'; did you mean '{guess}'?")
        elif unread:
            unread(node, f"nothing reads '{key}'; keys start with network., trainer. or dataset.")


def check_sections(context: CheckContext, known: Sequence[str]) -> None:
    for key, child in context.section.without(*known).entries.items():
        if key in ("search_algorithm", "search_space"):
            context.findings.warn(child, "only a SearchPipeStep reads this")
        else:
            context.findings.unknown_key(child, key, known)
