"""A search step's sections, as its algorithm and a built-in space complete them."""

import inspect
from collections.abc import Mapping
from typing import Any

from vega.config.binding import build, find_component
from vega.config.findings import Findings
from vega.config.node import Node, typed
from vega.networks.blueprint import COMPRESSION_KEYS
from vega.networks.layers import DataShape
from vega.registry import ClassFactory, ClassType
from vega.search.algorithms import Algorithm
from vega.search.network_space import OWN_KEYS, NeedsData, NetworkSpace
from vega.steps.search_setup import DEFAULT_ALGORITHM
from vega.trainer.job import Role
from vega.trainer.planning import plan_trial
from vega.trainer.recipe import Candidate, resolve


def built_in_algorithm(step: Node) -> Algorithm | None:
    """Its mistakes are reported when the search is read."""
    section, unheard = typed(step["search_algorithm"]), Findings()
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


def shaped(step: Node, findings: Findings, data: DataShape | None) -> Node | None:
    """Return None after reporting why the sections cannot be completed, or if only `data` is lacking."""

    def with_space(step: Node) -> Node:
        component, section = _network_space(step), step["search_space"]
        space = build(component, section, findings, elsewhere=OWN_KEYS) if component else None
        return space.spelt_into(step, data) if space else step

    errors, algorithm = findings.error_count, built_in_algorithm(step)
    with findings.blaming(step["search_space"] if step["search_space"].given else step["search_algorithm"]):
        try:
            step = algorithm.shaped(step, with_space, data) if algorithm else with_space(step)
        except NeedsData:
            return None
    return step if findings.error_count == errors else None


def data_shape(step: Node, findings: Findings, cache: dict[str, Any]) -> DataShape | None:
    """Read the step's data, if its space may depend on that."""
    if not (_network_space(step) or getattr(built_in_algorithm(step), "inherits_weights", False)):
        return None
    recipe = resolve(Node({"dataset": step["dataset"]}, step.origin), Candidate(desc=None), Role.SEARCH)
    plan = plan_trial(recipe, findings)
    shape = plan and plan.rehearse(findings, cache).data_shape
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
