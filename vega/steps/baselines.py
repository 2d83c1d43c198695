"""The further trainings by which a fully-train step tells whether its search was worth it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any, Literal

from vega.config.node import Node, typed
from vega.errors import RunFailed
from vega.report.models import Model
from vega.report.records import BASELINE_KEY, REPEAT_KEY, SCHEDULE_KEY
from vega.search.algorithms import Algorithm
from vega.search.space import MAX_DRAWS, Sample
from vega.search.strategy import Order
from vega.seeding import derive_seed
from vega.steps.context import CheckContext, Outlook, StepContext
from vega.steps.ledger import desc_of
from vega.steps.quota import Screen
from vega.steps.sampled_networks import network_part
from vega.trainer.plan import DATA_FACTS
from vega.trainer.recipe import Candidate

Baseline = Literal["own", "random"]


def kinds_of(baseline: Baseline | Sequence[Baseline] | None) -> list[Baseline]:
    return list(dict.fromkeys([baseline] if isinstance(baseline, str) else baseline or ()))


def comparing_orders(
    context: StepContext, section: Node, models: Sequence[Model], kinds: Sequence[Baseline], seeds: int
) -> list[Order]:
    """Each has an id, and so a seed, of its own. They go round by round, so that a budget treats all kinds alike."""
    picks = _random_picks(context, models[0], seeds) if "random" in kinds else []
    own = _own_network(section, context.outlook).plain()

    def rounds() -> Iterator[Order]:
        for turn in range(seeds):
            for model in models if turn else ():
                yield Order(trial=0, hps=model.hps, desc=model.desc or None, extras={REPEAT_KEY: model.id})
            for kind in kinds:
                yield replace(
                    picks[turn] if kind == "random" else Order(trial=0, desc=own), extras={BASELINE_KEY: kind}
                )

    ids = itertools.count(max(model.id for model in models) + 1)
    return [replace(order, trial=next(ids)) for order in rounds()]


def check_baselines(context: CheckContext, section: Node, kinds: Sequence[Baseline], seeds: int) -> list[Candidate]:
    """Return the baselines that are known already, to be checked as trials."""
    findings, outlook, settings = context.findings, context.outlook, section["pipe_step"]
    if seeds > 1 and (fixed := typed(section["trainer"])["seed"]).given:
        findings.error(fixed, f"would make all {seeds} of pipe_step.seeds the same; leave it out, or use general.seed")
    if kinds and settings["load_weights"].given and settings["load_weights"].value:
        findings.warn(settings["load_weights"], "gives the models a start that the baseline does not have")
    if "random" in kinds and _latest_search(outlook) is None:
        findings.error(settings["baseline"], "'random' draws from a search's space, and none comes before")
    if "own" not in kinds:
        return []
    if outlook.input_step is None and outlook.input_models is None:
        findings.error(settings["baseline"], "this step trains its own model already, so there is nothing to compare")
        return []
    return [Candidate(desc=_own_network(section, outlook))]


def _own_network(section: Node, outlook: Outlook) -> Node:
    """The step's own, or else the first that the file gives. A function trainer has none."""
    sections = [section, *(earlier.section for earlier in reversed(outlook.upstream))]
    return next((typed(desc) for each in sections if (desc := each["model"]["model_desc"]).given), Node())


def _latest_search(outlook: Outlook) -> Outlook | None:
    """A compression's space belongs to one trained model, so it does not count."""
    for earlier in outlook.upstream:
        algorithm = earlier.search and earlier.search.algorithm
        compresses = isinstance(algorithm, Algorithm) and algorithm.inherits_weights
        if earlier.search and earlier.search.space.parameters and not compresses:
            return earlier
    return None


def _random_picks(context: StepContext, best: Model, count: int) -> list[Order]:
    """What the latest search did not choose stays as the best model has it."""
    searched = _latest_search(context.outlook)
    assert searched is not None
    assert searched.search is not None
    space, section = searched.search.space, searched.section
    if not searched.has_own_network and best.desc:
        section = section.with_entries({"model": Node({"model_desc": Node.of(best.desc)})})
    measured: dict[str, Any] = searched.search.memory.setdefault("baselines", {})  # every forecast draws them again
    screen = Screen(context.quota, section, {DATA_FACTS: context.outlook.data_facts}, measured)
    kept = {key: value for key, value in best.hps.items() if key not in space.parameters and key != SCHEDULE_KEY}

    def order_of(sample: Sample) -> Order:
        desc = desc_of(section, Order(trial=0, hps=network_part(sample)))
        return Order(trial=0, hps=kept | sample, desc=desc or None)

    rng = Random(derive_seed(context.seed, "baseline"))
    drawn = (order_of(space.draw(rng)) for _ in range(MAX_DRAWS * count))
    picks = list(itertools.islice((order for order in drawn if screen.admits(order.hps, order.desc)), count))
    if len(picks) < count:
        raise RunFailed(f"only {len(picks)} of {MAX_DRAWS * count:,} random picks are within the quota")
    return picks
