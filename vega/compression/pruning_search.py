"""PruneEA's search in a user's own module: evolve how much to cut where, and then trace the curve of the trade."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from vega.compression.algorithms import TICKS, ModulePruning
from vega.compression.pruner import Numbers, Pruner, Selection, distortion, outputs_of
from vega.compression.shipped import Measured, ShippedCosts
from vega.config.limits import Limits
from vega.errors import TrialFailed
from vega.inference.traced_files import HARMFUL_DRIFT
from vega.networks.folding import Form
from vega.trainer.job import JobContext

# Items, at least and at most, and the part of the search's time that they may take.
_READING, _JUDGING, _SCORING = (32, 384, 0.15), (8, 32, 0.25), (32, 96, 0.02)
_PASSES_A_READING = 4
_EVOLUTION_ENDS, _CURVE_ENDS = 0.7, 0.95  # parts of the search's time
_LATENCY_MARGIN = 0.88  # the part of the limit that a choice may use, since timings vary from run to run
_WORTHWHILE_SPEEDUP = 1.3
_CLOSE_ENOUGH, _MOST_CORRECTIONS = 0.95, 8
_CURVE = (0.5, 1.5, 0.75, 2.0)  # times the winner's costs
_FRONT = (0.5, 0.25, 0.75, 0.35, 0.15)  # times the whole network's costs, where there is no target


@dataclass(kw_only=True)
class PruningSearch:
    """Finds the cuts that change a network's outputs least among those that meet the target and the limits."""

    algorithm: ModulePruning
    limits: Limits
    pruner: Pruner
    shipped: ShippedCosts
    context: JobContext
    seed: int
    findings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._begun, self._seconds = self.context.stopwatch.elapsed, max(self.context.seconds_left, 1.0)
        self._first_tick = self._ticks = max(self.context.job.history, default=-1) + 1
        self._rng, self._whole = np.random.default_rng(self.seed), self.pruner.costs(self.pruner.whole)
        self._prices = np.ones(len(self.pruner.groups) + len(self.pruner.blocks))
        self._measured: dict[Selection, Measured] = {}

    def run(self) -> list[Measured]:
        """Search, and return the networks that were measured for the curve, with the winner first."""
        whole = self.pruner.whole
        if self.limits and not self.algorithm.macs_ratio and (form := self._form_without_pruning()):
            self.findings.append(f"the network meets the limits in the form {form}, so nothing is cut")
            return [self.shipped.measure(whole, form)]
        self._analyze()
        if not (self.limits or self.algorithm.macs_ratio):
            self._evolve({"macs": _FRONT[0] * self._whole["macs"]})
            return self._curve([{"macs": share * self._whole["macs"]} for share in _FRONT], [])
        targets = self._corrected(self._first_targets())[0]
        self._evolve(targets)
        targets, winner = self._corrected(targets)
        scaled = [{name: value * factor for name, value in targets.items()} for factor in _CURVE]
        return self._curve(scaled, [self._measure(winner)])

    @property
    def _spent(self) -> float:
        return (self.context.stopwatch.elapsed - self._begun) / self._seconds

    def _tick(self, done: float) -> None:
        """Show the part that is done as an epoch."""
        if (tick := min(int(max(done, self._spent) * TICKS), TICKS - 1)) >= self._ticks:
            for epoch in range(self._ticks, tick + 1):
                self.context.report(epoch, {})
            self._ticks = tick + 1

    def _form_without_pruning(self) -> Form | None:
        if self.limits.exceeded(self._whole["parameters"]):
            return None
        fitting = self.shipped.files(self.pruner.whole).forms_within(self.limits, _LATENCY_MARGIN)
        return next((form for form in fitting if form != "int8" or self._form == "int8"), None)

    @cached_property
    def _form(self) -> Form:
        """The form to count on. Integers are taken only where they are needed, and do this network little harm."""
        files, limit = self.shipped.files(self.pruner.whole), self.limits.latency
        if limit and (in_floats := files.latency("float32")) > _LATENCY_MARGIN * limit:
            if in_floats < _WORTHWHILE_SPEEDUP * files.latency("int8"):
                self.findings.append("int8 is hardly faster than floats for this network on this host")
            elif (drift := self.shipped.drift(self.pruner.whole, "int8")) > HARMFUL_DRIFT:
                self.findings.append(f"int8 would change this network's answers too much, with a drift of {drift:.2g}")
            else:
                return "int8"
        return "int8_weights" if self.limits.size and files.size("float32") > self.limits.size else "float32"

    def _items(self, least: int, most: int, part: float, passes: float) -> int:
        return int(min(max(part * self._seconds / (passes * self.shipped.pass_seconds), least), most))

    def _analyze(self) -> None:
        reading = self.shipped.inputs("train", self._items(*_READING, _PASSES_A_READING))
        judging = self.shipped.inputs(
            "train", self._items(*_JUDGING, len(self._prices) + len(self.pruner.groups) + 1), seed=1
        )
        self.pruner.analyze(reading, list(judging))
        self._tick(0.3)

    def _first_targets(self) -> dict[str, float]:
        """Guess the arithmetic costs at which the file meets the limits, from the file of the whole network."""
        whole, targets = self._whole, self._exact_targets()
        return targets | self._implied(self.pruner.whole, whole) if self.limits.size or self.limits.latency else targets

    def _exact_targets(self) -> dict[str, float]:
        ratio = self.algorithm.macs_ratio
        given = {"parameters": self.limits.parameters, "macs": ratio and ratio * self._whole["macs"]}
        return {name: value for name, value in given.items() if value}

    def _usage(self, selection: Selection) -> dict[str, float]:
        """Return the part of the limits of size and latency that a real file uses, by the cost that stands for each."""
        limits, usage = self.limits, {}
        if limits.size:
            usage["parameters"] = self.shipped.files(selection).size(self._form) / limits.size
        if limits.latency:
            aim = _LATENCY_MARGIN * limits.latency
            usage["work"] = self.shipped.files(selection).latency(self._form, aim) / aim
        return usage

    def _implied(self, selection: Selection, costs: Mapping[str, float]) -> dict[str, float]:
        """Return targets that would just meet the limits, if the file's figures went in proportion with its costs."""
        exact = self._exact_targets()
        # Part of a file's size and time is fixed, so a step in proportion would always fall short.
        scaled = {
            name: costs[name] * used ** (-1.3 if used > 1 else -1) * 0.99
            for name, used in self._usage(selection).items()
        }
        return {name: min(value, exact.get(name, math.inf)) for name, value in scaled.items()}

    def _corrected(self, targets: dict[str, float]) -> tuple[dict[str, float], Selection]:
        """Adjust the targets until a real file lies just within the limits, and return them with that selection."""
        fitting: list[tuple[dict[str, float], Selection]] = []
        for attempt in range(_MOST_CORRECTIONS + 1):
            is_last = attempt == _MOST_CORRECTIONS
            selection = self.pruner.smallest if is_last else self.pruner.select(targets, self._prices)
            usage, costs = self._usage(selection), self.pruner.costs(selection)
            if all(used <= 1 for used in usage.values()):
                fitting.append((targets, selection))
            # A limit that is met with room to spare only matters if its target has held the selection back.
            is_tight = all(
                used > _CLOSE_ENOUGH or costs[name] < _CLOSE_ENOUGH * targets[name] for name, used in usage.items()
            )
            if fitting and (is_tight or attempt >= 3 or self._spent > _CURVE_ENDS):
                return max(fitting, key=lambda entry: math.prod(self.pruner.costs(entry[1]).values()))
            targets = targets | self._implied(selection, costs)
        files = self.shipped.files(self.pruner.smallest)
        if over := self.limits.exceeded(None, files.size(self._form), files.latency(self._form)):
            raise TrialFailed(f"no pruning meets general.limits: the smallest network has {'; '.join(over)}")
        return targets, self.pruner.smallest

    def _evolve(self, targets: Mapping[str, float]) -> None:
        """Improve the prices of the cuts, since their harms were measured one at a time, and do not simply add up."""
        policy, pruner = self.algorithm.policy, self.pruner
        inputs = list(self.shipped.inputs("val", self._items(*_SCORING, 1)))
        reference, scores = outputs_of(pruner.module, inputs), dict[Selection, float]()
        population: list[tuple[float, Numbers]] = []
        count = self.algorithm.trials or policy.random_samples + policy.num_individual * policy.num_generation
        for number in range(count):
            if number and self._spent > _EVOLUTION_ENDS:
                break
            prices = self._prices
            if number >= policy.random_samples:  # the best of three of the best
                prices = population[self._rng.integers(len(population), size=3).min()][1] * self._mutation() ** 0.6
            elif number:
                prices = prices * self._mutation()
            if (selection := pruner.select(targets, prices)) not in scores:
                try:
                    scores[selection] = distortion(outputs_of(pruner.cut(selection), inputs), reference)
                except RuntimeError:  # each cut was tried, but not at each width
                    scores[selection] = math.inf
                population = sorted([*population, (scores[selection], prices)], key=lambda entry: entry[0])
                del population[policy.num_individual :]
            self._tick(0.3 + (_EVOLUTION_ENDS - 0.3) * number / count)
        self._prices, first = population[0][1], next(iter(scores.values()))
        told = f"changes the outputs by {population[0][0]:.1%} of their variance, and the first by {first:.1%}"
        self.findings.append(f"of {len(scores)} ways to prune, the best {told}")

    def _mutation(self) -> Numbers:
        """Return factors for the prices. They shift the cuts between early and late layers, and between their kinds."""
        groups, blocks = self.pruner.groups, len(self.pruner.blocks)
        depth = np.concatenate([np.linspace(-1, 1, len(groups)), np.linspace(-1, 1, blocks)])
        is_stream = np.array(
            [len(group.layers) > 1 and sum(m.reads for m in group.members) > 1 for group in groups] + [False] * blocks
        )
        is_block = np.arange(len(depth)) >= len(groups)
        shared = self._rng.normal(0, 0.7, 3) @ np.stack([depth, is_stream, is_block])
        factors: Numbers = np.exp(shared + self._rng.normal(0, 0.4, len(depth)))
        return factors

    def _measure(self, selection: Selection) -> Measured:
        if selection not in self._measured:
            self._usage(selection)  # which times a file that is near the limit with more care
            self._measured[selection] = self.shipped.measure(selection, self._form)
        return self._measured[selection]

    def _curve(self, targets: Sequence[Mapping[str, float]], found: list[Measured]) -> list[Measured]:
        """Add a network for each of these targets, as far as there is time."""
        begun = self._spent
        for done, each in enumerate(targets):
            if found and self._spent + (self._spent - begun) / max(done, 1) > _CURVE_ENDS:
                break
            if (selection := self.pruner.select(each, self._prices)) not in self._measured:
                found.append(self._measure(selection))
            self._tick(_EVOLUTION_ENDS + (1 - _EVOLUTION_ENDS) * done / len(targets))
        return found
