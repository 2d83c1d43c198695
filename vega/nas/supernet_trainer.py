"""Training a supernet on one sampled network (a path) per batch, and evolutionary search on its shared weights."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random

from torch import Tensor, nn

from vega.config.diagnostics import ConfigError
from vega.errors import TrialFailed, describe
from vega.execution.journal import DiscoveredCandidate, candidate_weights_name
from vega.nas.one_shot import SEARCHED_KEY, CARSAlgorithm, CarsPolicy, SupernetSearch
from vega.nas.sharing import SharingLearner, SharingTrainer, calibrate, calibration_batches
from vega.nas.supernet import Paths, Supernet
from vega.networks.spec import NetworkSpec
from vega.networks.weights import snapshot_weights, write_tensors
from vega.report.ranking import costs, rank_key
from vega.report.records import Metrics, Status, TrialRecord
from vega.search.algorithms import complete_initial
from vega.search.evolution import EvolutionSearcher, best_trials
from vega.search.parameters import Choice, Interval
from vega.search.space import Sample
from vega.seeding import PrivateRandomness, derive_seed, seed_globals
from vega.steps.screening import QuotaFilter, SampledNetworks
from vega.trainer.callbacks import CallbackList
from vega.trainer.checkpoint import save_checkpoint
from vega.trainer.engines.torch.device import try_channels_last
from vega.trainer.metrics import as_metrics
from vega.trainer.spec import TrainingSpec
from vega.trainer.state import Assignment, Stateful

_EXAMPLES = 60  # random networks from which the shared weights take their shapes
_DRAWS_A_STEP = 4  # tries to draw a path within the quota, before an earlier path is trained again
_EXPLORATION = 0.25  # the share of steps that train a random path, so that new children find trained weights
_PROBED_CANDIDATES, _MOST_CANDIDATES = 3, 500
_SAVE_EVERY_SECONDS = 10.0

Scored = tuple[Sample, Metrics]


@dataclass
class _Progress:
    """The state of the evolutionary search. A checkpoint stores these fields by name."""

    population: list[Sample] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)  # with the final weights

    def state_dict(self) -> dict[str, object]:
        return vars(self)

    def load_state_dict(self, state: dict[str, object]) -> None:
        vars(self).update(state)


class _SupernetLearner(SharingLearner):
    """Trains one sampled network on each batch, and scores networks with the weights that they inherit."""

    def __init__(self, assignment: Assignment[TrainingSpec], callbacks: CallbackList) -> None:
        super().__init__(assignment, callbacks)
        self._generation_seconds = 0.0
        section, algorithm = self.context.setup.section, self._search.algorithm
        assert isinstance(algorithm, SupernetSearch | CARSAlgorithm)
        self._algorithm = algorithm
        self._progress = _Progress()
        self._cars: CarsPolicy | None = algorithm.policy if isinstance(algorithm, CARSAlgorithm) else None
        searched = section["model"].with_entries({"model_desc": section[SEARCHED_KEY]})
        self._searched = SampledNetworks(section.with_entries({"model": searched}), self.data.shape)
        self._is_scaled_up = algorithm.scale_up.given
        untimed = replace(self._quota, bounds=self._quota.counted)
        self._worth_training = QuotaFilter(untimed, section, self.context.cache).admits
        self._trained_paths: list[Sample] = []  # in this epoch
        seed_globals(derive_seed(self.assignment.seed, "model"))
        self.engine.model = self._supernet = Supernet(self._examples())
        self._supernet.follow(self._build(self._searched, self._typical)[0])
        self._paths = Paths(self._supernet, self._searched.desc, self.data.shape, self.engine.device)

    @cached_property
    def _typical(self) -> Sample:
        """The trial's own hyperparameters, which describe a network of median cost."""
        return {key: value for key, value in self.context.job.hps.items() if key in self._problem.space.parameters}

    def _examples(self) -> Iterator[nn.Module]:
        """Yield random networks and the largest ones, from which the shared weights take their shapes."""
        space, rng = self._problem.space, Random(0)
        largest = {key: max(parameter.probes()) for key, parameter in space.parameters.items() if _is_size(parameter)}
        samples = [self._typical, *space.probes(), *(space.draw(rng) for _ in range(_EXAMPLES))]
        samples += [space.complete(sample | largest, rng) for sample in space.probes() if largest]
        for sample in {self._searched.identity(sample): sample for sample in samples}.values():
            if not space.is_forbidden(sample):
                with suppress(ConfigError):  # it does not fit the data, and the check has warned of that
                    yield self._build(self._searched, sample)[0]

    def build_model(self) -> None:
        super().build_model()
        # The supernet has no layers of its own on which the engine could have tried that memory layout.
        if self.plan.settings.channels_last and not self.engine.channels_last:
            typical = self._build(self._searched, self._typical)[0]
            self.engine.channels_last = try_channels_last(typical, self.data.sample_inputs)

    def stateful(self) -> dict[str, Stateful]:
        return super().stateful() | {"evolution": self._progress}

    def begin_epoch(self, epoch: int) -> None:
        self._trained_paths = [self._typical]

    def train_batch(self, raw: object, index: int, count: int) -> float | Tensor:
        rng, population = self._problem.rng("path", self._epoch, index), self._progress.population
        if population and rng.random() > _EXPLORATION:
            sample = rng.choice(population)
        else:
            draws = (self._problem.space.draw(rng) for _ in range(_DRAWS_A_STEP))
            fresh = next((drawn for drawn in draws if self._worth_training(drawn, None)), None)
            if fresh:
                self._trained_paths.append(fresh)
            sample = fresh or rng.choice(self._trained_paths)
        try:
            self._supernet.follow(self._paths.get(sample))
        except ConfigError:  # the check has warned that some networks do not fit the data
            self._supernet.follow(self._paths.get(self._typical))
        return super().train_batch(raw, index, count)

    def valid_epoch(self) -> Metrics:
        """Validate one typical network, which stands for all."""
        with self._standing_in(*self._inheriting(self._typical)):
            return super().valid_epoch()

    @cached_property
    def _calibration(self) -> list[object]:
        return calibration_batches(self)

    def _inheriting(self, sample: Sample) -> tuple[nn.Module, NetworkSpec]:
        """Build a network with the supernet's weights, and fit its running statistics to them."""
        with PrivateRandomness(0).active():
            network, spec = self._build(self._searched, sample)
            self._supernet.hand_down(network)
            if self.engine.channels_last:
                try_channels_last(network, self.data.sample_inputs)
            calibrate(network, self._calibration)
        return network, spec

    def _score_network(self, sample: Sample) -> Metrics:
        try:
            built = self._inheriting(sample)
        except ConfigError as error:
            return {"error": describe(error)}
        with self._standing_in(*built):
            metrics = self.plan.new_metrics(with_evaluator=True)
            scores = self.score(self.loaders.valid, metrics, self.loaders.batches("valid"))
        if self._is_scaled_up:
            built = self._build(self._full_size, sample)
        return as_metrics(scores) | self._costs_of(*built)

    def _evolve(self, scored: list[Scored], start: Sequence[Sample], count: int, *address: object) -> Iterator[None]:
        """Evolve until `scored` has `count` networks, beginning with `start`. Yields after scoring each one."""
        if isinstance(self._algorithm, CARSAlgorithm):
            size = self._algorithm.policy.num_individual
        else:
            size = min(self._algorithm.population, max(2, count // 3))
        searcher = EvolutionSearcher(self._problem, size, size)
        for number in range(count):
            if number == len(scored):
                sample = start[number] if number < len(start) else searcher.suggest(self._problem.rng(*address, number))
                if sample is None:
                    return
                scored.append((sample, self._score_network(sample)))
                yield
            searcher.add_trial(number, scored[number][0])
            searcher.on_trial_complete(_as_trials(scored[number : number + 1], number)[0])

    def end_epoch(self, metrics: Metrics | None) -> None:
        super().end_epoch(metrics)
        job, stopwatch, cars = self.context.job, self.context.stopwatch, self._cars
        if cars is None or job.probe:
            return
        stopwatch.switch("train")  # a cost of each epoch, which a budget lowers with their number
        for generation in range(cars.generations_after(self._epoch, self.state.epochs)):
            if job.time_limit and not job.time_limit.allows_generation(stopwatch.elapsed, self._generation_seconds):
                break
            begun = time.monotonic()
            scored: list[Scored] = []
            list(self._evolve(scored, self._progress.population, cars.generation_size, self._epoch, generation))
            fittest = best_trials(_as_trials(scored), self._problem.objectives, (), cars.num_individual)
            self._progress.population = [trial.hps for trial in fittest]
            self._generation_seconds += time.monotonic() - begun

    def _discover(self) -> tuple[list[DiscoveredCandidate], dict[str, object]]:
        self._final_search()
        objectives = self._problem.objectives
        trials, chosen = self._chosen()
        if not trials:
            first = next((metrics for _, metrics in self._progress.scored), {})
            raise TrialFailed(f"no network has a finite {' and '.join(objectives)}: {first.get('error', first)}")
        trials.sort(key=lambda trial: (trial.id not in chosen, rank_key(trial.performance, objectives)))
        discovered = []
        for place, trial in enumerate(trials[:1] if self.context.job.probe else trials):
            name = candidate_weights_name(place) if trial.id in chosen and not self._is_scaled_up else None
            if name:
                write_tensors(self.context.folder / name, snapshot_weights(self._inheriting(trial.hps)[0]))
                self.context.stopwatch.note_size("weights_bytes", (self.context.folder / name).stat().st_size)
            discovered.append(DiscoveredCandidate(trial.hps, trial.performance, name))
        return discovered, {}

    def _chosen(self) -> tuple[list[TrialRecord], list[int]]:
        """Return the networks that have a final score, and the ids of those among them to hand on."""
        objectives = self._problem.objectives
        trials = [trial for trial in _as_trials(self._progress.scored) if costs(trial.performance, objectives)]
        return trials, [trial.id for trial in self._search.choose(trials, objectives)] if trials else []

    def _final_search(self) -> None:
        """Evolve networks on the final weights. A probe (a timing run) scores a few, and extrapolates the rest."""
        progress, stopwatch, cars = self._progress, self.context.stopwatch, self._cars
        algorithm, limit = self._algorithm, self.context.job.time_limit
        count = algorithm.policy.generation_size if isinstance(algorithm, CARSAlgorithm) else algorithm.candidates
        if limit and self.assignment.pacer.skipped and not algorithm.trials:
            count = max(count, _MOST_CANDIDATES)  # the training has left a margin, which more scoring can use
        stopwatch.switch("ending")
        before, saved = stopwatch.seconds("ending"), time.monotonic()
        first = [*complete_initial(self._problem), *progress.population]
        for done, _ in enumerate(self._evolve(progress.scored, first, count, "last"), start=1):
            stopwatch.switch("ending")
            each = (stopwatch.seconds("ending") - before) / done
            if self.context.job.probe and done == _PROBED_CANDIDATES:
                epochs = self.plan.settings.epochs
                generations = sum(cars.generations_after(epoch, epochs) for epoch in range(epochs)) if cars else 0
                total = min(count, self._problem.space.size())
                stopwatch.move(each * max(0, total - done), None, "ending")
                stopwatch.add_to_each_lap(each * total * generations / max(epochs, 1), "train")
                return
            if limit and not limit.allows_scoring(stopwatch.elapsed, each, len(self._chosen()[1])):
                return
            if time.monotonic() - saved > _SAVE_EVERY_SECONDS:
                save_checkpoint(self._epoch - 1, self.state, self, self.callbacks)
                saved = time.monotonic()


class SupernetTrainer(SharingTrainer):
    """Runs a search on a supernet, SupernetSearch or CARS, as one trial."""

    learner_class = _SupernetLearner


def _as_trials(scored: Sequence[Scored], first: int = 0) -> list[TrialRecord]:
    return [
        TrialRecord(id=number, status=Status.FINISHED, hps=sample, performance=metrics)
        for number, (sample, metrics) in enumerate(scored, start=first)
    ]


def _is_size(parameter: object) -> bool:
    """Tell whether a parameter's values are ordered numbers, such as widths."""
    if isinstance(parameter, Choice):
        return parameter.ordered and all(isinstance(value, int | float) for value in parameter.choices)
    return isinstance(parameter, Interval)
