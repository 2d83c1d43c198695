"""Checking a search step before step one.

A search step's sections, as its algorithm and a built-in space complete them.
"""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vega.config.binding import build, find_component
from vega.config.diagnostics import Diagnostics, suggestion
from vega.config.node import Node, typed
from vega.execution.context import CheckContext
from vega.execution.journal import users_describer
from vega.networks.layers import DataShape
from vega.networks.spec import COMPRESSION_KEYS
from vega.registry import ClassFactory, ClassType
from vega.search.algorithms import Algorithm
from vega.search.space import OWN_KEYS, NeedsData, NetworkSpace, Sample
from vega.steps.inputs import check_files, check_inputs, going_on_from
from vega.steps.search.screening import SIZE_SCORES, QuotaFilter
from vega.steps.search.setup import DEFAULT_ALGORITHM, SearchSetup, check_warm_start, fill_outlook, read_search
from vega.steps.trial_check import (
    SECTIONS,
    check_keys,
    check_sections,
    check_trials,
    search_objectives,
    target_direction,
)
from vega.trainer.cache import Cache
from vega.trainer.job import Role
from vega.trainer.latency import DEVICE_LATENCY
from vega.trainer.plan import TrialPlan
from vega.trainer.planning import plan_metrics_only, plan_trial
from vega.trainer.trial_config import Candidate, resolve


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
    if (space := _network_space(step)) and space.networks and not names_a_network:
        step = step.with_path("model.model_desc.type", Node(space.networks[0], step["search_space"].origin))
    algorithm = built_in_algorithm(step)
    return algorithm.translated(step) if algorithm else step


def shaped(step: Node, diagnostics: Diagnostics, data: DataShape | None) -> Node | None:
    """Return None after reporting why the sections cannot be completed, or if only `data` is lacking."""

    def with_space(step: Node) -> Node:
        component, section = _network_space(step), step["search_space"]
        space = build(component, section, diagnostics, elsewhere=OWN_KEYS) if component else None
        return space.spelt_into(step, data) if space else step

    errors, algorithm = diagnostics.error_count, built_in_algorithm(step)
    with diagnostics.blaming(step["search_space"] if step["search_space"].given else step["search_algorithm"]):
        try:
            step = algorithm.shaped(step, with_space, data) if algorithm else with_space(step)
        except NeedsData:
            return None
    return step if diagnostics.error_count == errors else None


def data_shape(step: Node, diagnostics: Diagnostics, cache: Cache) -> DataShape | None:
    """Read the step's data, if its space may depend on that."""
    if not (_network_space(step) or getattr(built_in_algorithm(step), "inherits_weights", False)):
        return None
    trial_config = resolve(Node({"dataset": step["dataset"]}, step.origin), Candidate(desc=None), Role.SEARCH)
    plan = plan_trial(trial_config, diagnostics)
    shape = plan and plan.try_on_data(diagnostics, cache).data_shape
    return DataShape.from_json(shape) if shape else None


def takes_inputs_weights(step: Node, input_desc: Mapping[str, Any] | None) -> bool:
    """Tell whether the network to compress is the input model's, and has no weights of its own."""
    model = step["model"]
    if input_desc is None or model["pretrained_model_file"].given or model["pretrained"].given:
        return False
    ours, theirs = (
        typed(desc).without(*COMPRESSION_KEYS).plain() for desc in (model["model_desc"], Node.of(input_desc))
    )
    return bool(ours == theirs)


def _network_space(step: Node) -> type[NetworkSpace] | None:
    name = step["search_space"]["type"]
    if name.given and ClassFactory.is_exists(ClassType.SEARCHSPACE, name.as_text):
        component = ClassFactory.get_cls(ClassType.SEARCHSPACE, name.as_text)
        return component if inspect.isclass(component) and issubclass(component, NetworkSpace) else None
    return None


def check_search(context: CheckContext) -> None:
    diagnostics, info = context.diagnostics, context.info
    check_sections(context, ["search_algorithm", "search_space", *SECTIONS])
    inputs = check_inputs(context)
    section, network_known = check_files(replace(context, section=translated(context.section)))
    info.has_own_network = section["model"]["model_desc"].given
    if inputs and not info.has_own_network:
        section, network_known = going_on_from(section, inputs[0]), network_known and inputs[0].desc is not None
    algorithm = built_in_algorithm(section)
    if algorithm and algorithm.inherits_weights:
        _check_parent(context, section, algorithm, inputs[0] if inputs else None, network_known)
    info.data_shape = data_shape(section, diagnostics, context.cache) if context.reads_data else None
    if (completed := shaped(section, diagnostics, info.data_shape)) is None:
        return
    section = info.section = completed
    setup, space, declared = read_search(section, diagnostics)
    built_in = setup is not None and isinstance(setup.algorithm, Algorithm)
    if not built_in and not section["model"]["model_desc"].given:
        network_known = False  # a user's algorithm may propose whole descriptions
    if described_by_user := users_describer(section) is not None:
        network_known = False
        if context.quota.screens_networks or (setup and setup.screen):
            diagnostics.error(
                section["search_space"]["type"], "has to_desc, so it cannot be screened; use `constraints`"
            )
    if any(key.startswith("network.") for key in declared.keys() - (space.parameters if space else {}).keys()):
        network_known = False  # one of its parameters is broken, and is reported as that
    probes: list[Sample] = space.probes() if space else [{}]
    candidates = [Candidate(hps=_located(probe, declared), desc=Node() if network_known else None) for probe in probes]
    plan = check_trials(context, section, candidates, Role.SEARCH, sampled=True)
    info.objectives = search_objectives(context, section, plan or plan_metrics_only(section))
    if plan and plan.metrics():  # the training loop, which reads three prefixes
        others_may_read = plan.runs_users_code or described_by_user or not built_in
        keys = {key: entry["key"] for key, entry in declared.items()}
        check_keys(keys, diagnostics, None if others_may_read else diagnostics.warn)
    info.epochs = None if "trainer.epochs" in declared else plan.settings.epochs if plan else 1
    saves = getattr(plan and plan.settings, "save_checkpoint", True)
    info.leaves_weights = algorithm is None or (algorithm.leaves_weights and (saves or algorithm.finds_several))
    if setup:
        fill_outlook(section, setup, info, diagnostics)
        if setup.warm_start:
            check_warm_start(setup.warm_start, section["search_algorithm"]["warm_start"], setup.space, context)
    if setup and plan:
        _check_quota(context, section, setup, plan, measurable=network_known and built_in)
        _check_screen(context, section, setup, plan, candidates[0])
    if algorithm and algorithm.needs_network and plan and not plan.metrics():
        diagnostics.error(section["trainer"], f"{type(algorithm).__name__} works on networks, not on a function")


def _check_quota(context: CheckContext, section: Node, setup: SearchSetup, plan: TrialPlan, measurable: bool) -> None:
    node, diagnostics, info = context.general.quota, context.diagnostics, context.info
    quota = context.quota
    info.quota = [*(bound.text for bound in quota.bounds), *["model_valid"] * quota.model_valid] or None
    info.limits = [quota.hours.get(context.name), quota.trials.get(context.name), list(quota.target or ())]
    named = [(bound.name, section["search_algorithm"]["constraints"]) for bound in setup.constraints]
    named += [(quota.target[0], node["target"]["type"])] if quota.target else []
    info.limited = [name for name, _ in named]
    for name, place in named:
        if not plan.runs_users_code and name not in plan.metrics():
            diagnostics.error(place, f"the trainer gives no '{name}'{suggestion(name, plan.metrics())}")
    if quota.target and (plan.runs_users_code or quota.target[0] in plan.metrics()):
        info.target_direction = target_direction(context, plan, quota.target[0])
    if quota.screens_networks and not plan.metrics():
        diagnostics.error(
            node, f"step '{context.name}' has a function trainer, whose network cannot be measured beforehand"
        )
    elif DEVICE_LATENCY in {bound.name for bound in quota.bounds} - plan.metrics().keys():
        diagnostics.error(node, f"step '{context.name}' has no evaluator.device_evaluator to measure {DEVICE_LATENCY}")
    elif quota.screens_networks and measurable and context.reads_data and not diagnostics.error_count:
        smallest = setup.algorithm.smallest(setup.space) if isinstance(setup.algorithm, Algorithm) else None
        with diagnostics.blaming(node):
            QuotaFilter(quota, section, context.cache).require_any(setup.space, smallest)


def _check_parent(
    context: CheckContext, section: Node, algorithm: Algorithm, parent: Candidate | None, is_known: bool
) -> None:
    """Check the model to compress as it is, with its weights."""
    model, info, source = section["model"], context.info, context.info.input_step
    if algorithm.needs_weights and not (model["pretrained_model_file"].given or model["pretrained"].given):
        lack = None
        if parent is None:
            lack = "put it after a step that trains one, or give pipe_step.models_folder or this file"
        elif source and not context.earlier[source].leaves_weights:
            lack = f"step '{source}' hands on no weights, so put a fully-train step between them"
        elif info.input_models and parent.weights is None:
            lack = "the best model of pipe_step.models_folder has no weights"
        elif is_known and parent.desc is not None and not takes_inputs_weights(section, parent.desc.plain()):
            lack = "the step describes another network than its input; leave that out, or give this file"
        if lack:
            name = type(algorithm).__name__
            context.diagnostics.error(model["pretrained_model_file"], f"{name} needs a trained model: {lack}")
    candidates = [Candidate(desc=Node() if is_known else None)]
    plan = check_trials(context, section, candidates, Role.SEARCH, sampled=parent is not None)
    if parent is not None and getattr(plan, "folds", 1) > 1:
        context.diagnostics.error(
            section["dataset"], "cannot have `folds` here: the model has trained on the other folds"
        )


def _check_screen(context: CheckContext, section: Node, setup: SearchSetup, plan: TrialPlan, one: Candidate) -> None:
    if setup.screen is None:
        return
    node, diagnostics = typed(section["search_algorithm"])["screen"], context.diagnostics
    known = [*ClassFactory.names(ClassType.SCORE), *SIZE_SCORES]
    if not plan.metrics() or not any(key.startswith("network") for key in setup.space.parameters):
        diagnostics.error(node, "compares networks, and this step searches none")
    for name in (name for name in setup.screen.names if name not in known):
        diagnostics.error(node, f"there is no score '{name}'{suggestion(name, known)}")
    if context.reads_data and one.desc is not None and not diagnostics.error_count:
        screen = QuotaFilter(context.quota, section, context.cache)
        tries = (screen.measure(probe, set(setup.screen.names)) for probe in setup.space.probes(most=8))
        if isinstance(first := next(tries), str) and all(isinstance(found, str) for found in tries):
            diagnostics.error(node, first)


def _located(sample: Sample, declared: dict[str, Node]) -> dict[str, Node]:
    """Give each sampled value the line of its hyperparameter, and its key as the path."""
    return {
        key: Node.of(value, replace(declared[key].origin, path=f"{declared[key].origin.path} ({key})"))
        for key, value in sample.items()
    }
