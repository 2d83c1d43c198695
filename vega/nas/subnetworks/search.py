"""The course of one search: probe many candidates, fine-tune a few, and record all of them with the winner first."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vega.datasets.splits import Data
from vega.errors import TrialFailed
from vega.execution.journal import DiscoveredCandidate
from vega.nas.subnetworks import views as viewing
from vega.nas.subnetworks.algorithm import TICKS, SubnetworkSearch
from vega.nas.subnetworks.probe import Task
from vega.nas.subnetworks.progress import Progress
from vega.nas.subnetworks.ranking import Probed, Ranking, backbone_of, time_a_pass
from vega.nas.subnetworks.recipe import Augmentation, Conditions, hyperparameters, training_work
from vega.nas.subnetworks.results import SCORES_FILE, Results
from vega.nas.subnetworks.samples import Images, draw_images
from vega.nas.subnetworks.space import STAND_IN, Candidate, Space, usual_sizes
from vega.nas.subnetworks.teaching import choose_teacher, score_images
from vega.nas.subnetworks.tuning import Finalist, Halving, rounds_for
from vega.networks.families import Views
from vega.networks.published import BackboneName
from vega.problems.base import ProblemType
from vega.search.space import Sample
from vega.seeding import derive_seed, seed_globals
from vega.trainer.distillation import StoredScores
from vega.trainer.engines.torch.device import governor
from vega.trainer.engines.torch.plan import TorchPlan
from vega.trainer.job import JobContext
from vega.trainer.parts import is_balanced

FULL_WORK = 600_000 * STAND_IN.work  # of a search that no budget shortens, roughly
# Parts of the search's time, at most. What it leaves goes to the final training, where a second usually gains more.
_RANKING_PART, _SCOUTING_PART, _TRANSFORMER_PART, _HALVING_PART = 0.4, 0.18, 0.35, 0.3
_FINAL_TIMES = 2.2  # a budget gives the final training about so many times the search's time
_USUALLY_USED = 0.8  # of the search's time
_PASSES_AN_IMAGE = 80  # the whole ranking takes about as long for each image as so many passes through the stand-in
_FEWEST_PROBED, _MOST_PROBED, _PROBED_A_CLASS = 100, 2000, 6
_FEWEST_TO_VALIDATE, _MOST_VALIDATING = 100, 1000  # with fewer, the probes' cross-validation decides alone
_VALIDATION_PASSES = 120  # as _PASSES_AN_IMAGE, for all validations of the halving
_FINALIST_STEPS = 80  # for which each finalist must have time in the first round
_FINALIST_COUNTS, _FINALISTS_A_BACKBONE = (8, 6, 4, 3, 2), 2
_HOPELESS = 1.6  # times the best promise
_SMALL_SIDE, _TINY_PARAMETERS = 64, 60_000  # up to which a network from scratch may win
_ENDING_SECONDS = 3.5
_TICKS_A_REPORT = 8
_TEACHING_MARGIN = 1.3  # on its forecast, since the halving may end late


@dataclass(kw_only=True)
class Search:
    """One run of a `SubnetworkSearch`, which fits itself into its job's time and continues from its checkpoint."""

    plan: TorchPlan
    algorithm: SubnetworkSearch
    context: JobContext
    seed: int
    data: Data
    problem: ProblemType
    fitted_to: dict[str, Any]  # of the stand-in
    space: Space
    files: Mapping[BackboneName, Path]

    def __post_init__(self) -> None:
        self._device, self._stopwatch = self.plan.loader_device(self.context), self.context.stopwatch
        self._by_class = self.problem.target == "class"
        self._progress = Progress.load(self.context, self.space) or Progress(seconds=self._seconds_left())
        self._first_tick = self._ticks = max(self.context.job.history, default=-1) + 1
        self._begun = self._stopwatch.elapsed

    def run(self) -> list[DiscoveredCandidate]:
        """Search, and return every candidate that was scored, the winner first."""
        seed_globals(derive_seed(self.seed, "search"))
        progress, left = self._progress, self.context.seconds_left
        until = self._stopwatch.elapsed + left - min(_ENDING_SECONDS, left / 10)
        self._stopwatch.switch("train")
        if not progress.finalists:
            for _ in self._rank():
                self._tick()
            progress.finalists = self._finalists(self._halving_seconds(until))
            progress.save(self.context)
        if len(progress.finalists) > 1 or progress.finalists[0].weights is None:
            for _ in self._halving.run(progress.finalists, self._stopwatch.elapsed + self._halving_seconds(until)):
                progress.save(self.context)
                self._tick()
        finalists = self._halving.best_first(progress.finalists) if progress.has_tuned else progress.finalists
        if finalists[0].rounds and finalists[0].loss == math.inf:
            raise TrialFailed("the training of every finalist diverged; is the learning rate too high?")
        teacher = self._teacher(finalists[0], until)
        views = self._views(finalists[0], until)
        self._stopwatch.switch("ending")
        recipe = partial(self._recipe, may_blend=self._by_class and teacher is None)
        results = Results(self.context, self.space, self._ranking, self.fitted_to, self._is_balanced, recipe, views)
        return results.discovered(finalists, teacher, self._findings(finalists, views))

    def _views(self, winner: Finalist, until: float) -> Views:
        """Return the winner's test-time augmentation. A shift may change a number to be predicted."""
        views: Views = "mirrored" if self._progress.augmentation.horizontal_mirror else "shifted"
        is_wanted = self.algorithm.views == "auto" and self.problem.target != "quantity"
        count = min(len(self.data.val), viewing.MOST_IMAGES)
        seconds = self._progress.speed.seconds_for(viewing.PASSES * count * winner.candidate.work)
        can_judge = count >= viewing.FEWEST_IMAGES and self._stopwatch.elapsed + seconds < until
        if not (is_wanted and can_judge and self.space.allows(winner.candidate, views)):
            return "single"
        validation = self._draw("val", count)
        is_harmless = viewing.are_harmless(views, winner, validation, self._task(validation), self._device)
        return views if is_harmless else "single"

    def _halving_seconds(self, until: float) -> float:
        left, leaders = until - self._stopwatch.elapsed, self._ranking.best_first()
        teacher = leaders and choose_teacher(self._ranking, leaders[0].loss, math.inf, self._teaching_time(until))
        if teacher:  # which gains more than a longer halving does
            left -= _TEACHING_MARGIN * self._ranking.teaching_seconds(teacher.candidate)
        return left if self.algorithm.finalists else min(left, _HALVING_PART * self._progress.seconds)

    def _seconds_left(self) -> float:
        return max(self.context.seconds_left, 1.0)  # a search that begins late still makes its first pass

    @property
    def _whole_seconds(self) -> float:
        """The search's time, which is finite even without a budget."""
        return min(self._progress.seconds, FULL_WORK / STAND_IN.work * self._pass_seconds)

    @cached_property
    def _raw_side(self) -> int:
        survey, source = self.data.survey, self.data.train.parts[0].source
        sides = survey.typical_size if survey else source.read(torch.arange(1)).shape[2:]  # type: ignore[attr-defined]
        return round(math.sqrt(sides[0] * sides[1]))

    @cached_property
    def _sizes(self) -> list[int]:
        return sorted(set(self.algorithm.sizes or usual_sizes(self._raw_side, bool(self.space.limits.latency))))

    @cached_property
    def _pass_seconds(self) -> float:
        """The time for one image through the stand-in, by which the samples are sized before any probe."""
        stand_in = self.space.candidate(STAND_IN.network, STAND_IN.size)
        return time_a_pass(stand_in, 32, self._device, lambda: self._stopwatch.elapsed)

    @property
    def _side(self) -> int:
        return min(max(self._sizes), max(self._raw_side, 16))

    def _draw(self, split: str, count: float) -> Images:
        own, seed = getattr(self.data, split), derive_seed(self.seed, "images", split)
        return draw_images(own, int(count), self._side, seed, self._by_class)

    @cached_property
    def _is_balanced(self) -> bool:
        return is_balanced(self.plan.loss, self.plan.cpu_loss(self.data))

    def _task(self, images: Images) -> Task:
        outputs, train, shares = self.fitted_to["num_classes"], self.data.train.parts[0], None
        if self._by_class and train.source.labels is not None and not self._is_balanced:
            labels = torch.from_numpy(train.source.labels[train.indices])
            shares = labels.bincount(minlength=outputs) / len(labels)
        return Task(self.problem.target, images.targets, outputs, shares)

    def _score(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        metrics, in_own_units = self.plan.new_metrics(with_evaluator=True), self.data.train.parts[0].source.in_own_units
        metrics(in_own_units(outputs), in_own_units(targets))
        return metrics.results

    @cached_property
    def _ranking(self) -> Ranking:
        progress = self._progress
        if not progress.probed_count:
            affordable = _RANKING_PART * progress.seconds / (_PASSES_AN_IMAGE * self._pass_seconds)
            needed = _PROBED_A_CLASS * self.fitted_to["num_classes"] if self._by_class else 0
            progress.probed_count = int(max(_FEWEST_PROBED, needed, min(affordable, _MOST_PROBED)))
        images, unlearnt = self._draw("train", progress.probed_count), None
        folds = images.folds(self._by_class)
        if len(self.data.val) < _FEWEST_TO_VALIDATE:  # too few to judge alone, but welcome as one more fold
            extra = self._draw("val", _FEWEST_TO_VALIDATE)
            unlearnt = torch.arange(len(extra)) + len(images)
            images, folds = images.joined(extra), [*folds, unlearnt]
        items, budget = len(self.data.train) + len(self.data.val), self.context.setup.general.budget_seconds or math.inf
        # On few images the search gets up to half of the budget, and the training no more than the rest.
        final_seconds = min(_FINAL_TIMES * progress.seconds, max(budget - _USUALLY_USED * progress.seconds, budget / 2))
        return Ranking(
            space=self.space,
            files=self.files,
            images=images,
            all_images=len(self.data.everything),
            task=self._task(images),
            folds=folds,
            unlearnt=unlearnt,
            device=self._device,
            score=self._score,
            clock=lambda: self._stopwatch.elapsed,
            epochs_for=lambda seconds: final_seconds / (items * seconds) if seconds else math.inf,
            after_batch=self._yield_cores,
            speed=progress.speed,
            found=progress.probed,
        )

    def _yield_cores(self) -> None:
        if self.context.job.under_budget:
            governor(self.context.cache).check()

    def _rank(self) -> Iterator[None]:
        progress, ranking = self._progress, self._ranking
        progress.seconds = self._seconds_left()
        found = Augmentation()  # with no probe to judge by, only what is never wrong
        if self.files:
            start = self._stopwatch.elapsed
            yield from ranking.scout(self._sizes, start + _SCOUTING_PART * progress.seconds)
            part = _RANKING_PART if len(self.data.val) >= _FEWEST_TO_VALIDATE else 1 - _SCOUTING_PART
            if self._stopwatch.elapsed < start + part * progress.seconds:
                found = ranking.augmentation()
            begun = self._stopwatch.elapsed
            seconds = _TRANSFORMER_PART * self._whole_seconds
            yield from ranking.try_transformers(self._sizes, seconds, may_shrink=not self.algorithm.sizes)
            until = start + part * progress.seconds + self._stopwatch.elapsed - begun
            yield from ranking.explore(self._sizes, min(until, start + (1 - _SCOUTING_PART) * progress.seconds))
        else:
            progress.speed.work, progress.speed.seconds = STAND_IN.work, self._pass_seconds
        if (mirror := self.algorithm.mirror) != "auto":
            found = replace(found, horizontal_mirror=mirror != "none", vertical_mirror=mirror == "both")
        # A turn or a shift may change a number that is to be predicted, such as an angle or a position.
        is_movable = self.problem.target != "quantity"
        progress.augmentation = replace(found, background=ranking.images.background() if is_movable else None)

    def _finalists(self, seconds: float) -> list[Finalist]:
        """Choose as many finalists as there is time to tell apart, of different backbones and sizes."""
        ranking = self._ranking
        can_validate = len(self.data.val) >= _FEWEST_TO_VALIDATE
        chosen = self._contenders(self.algorithm.finalists or (_FINALIST_COUNTS[0] if can_validate else 1))

        def has_time_for(count: int) -> bool:
            steps = [self._step_seconds(probed.candidate) for probed in chosen[:count]]
            return rounds_for(count) * count * _FINALIST_STEPS * statistics.fmean(steps or [0]) <= seconds

        count = self.algorithm.finalists or next(filter(has_time_for, _FINALIST_COUNTS if can_validate else ()), 1)
        if chosen and chosen[0].candidate.is_transformer:
            count = 1
        scratch = self._from_scratch(chosen[0] if chosen else None, count)
        finalists = [
            Finalist(
                candidate=probed.candidate,
                weights=ranking.starting_weights(probed),
                handicap=ranking.promise(probed) / ranking.promise(chosen[0]),
                probe_loss=probed.loss,
            )
            for probed in chosen[: max(1, count - len(scratch))]
        ]
        if not finalists + scratch:
            raise TrialFailed("no pretrained network meets general.limits, and `from_scratch` is false")
        return finalists + scratch

    def _contenders(self, count: int) -> list[Probed]:
        """Return up to so many of the most promising candidates. A transformer either leads alone, or is left out."""
        ranking, chosen = self._ranking, list[Probed]()
        for probed in ranking.best_first():
            if len(chosen) == count or (chosen and ranking.promise(probed) > _HOPELESS * ranking.promise(chosen[0])):
                break
            name, is_transformer = backbone_of(probed.candidate).name, probed.candidate.is_transformer
            sizes = [each.candidate.size for each in chosen if backbone_of(each.candidate).name == name]
            if len(sizes) == _FINALISTS_A_BACKBONE or probed.candidate.size in sizes or (is_transformer and chosen):
                continue
            if self.space.cost(probed.candidate):  # its own file's latency has not been measured before
                chosen.append(probed)
                if is_transformer:  # whose probe is all that it will be
                    break
        return chosen

    def _from_scratch(self, best: Probed | None, count: int) -> list[Finalist]:
        """Return a network without pretraining as a finalist, where such a one stands a chance."""
        wanted = self.algorithm.from_scratch
        if wanted == "auto" and best:
            is_simple = self._progress.augmentation.background is not None or self._raw_side <= _SMALL_SIDE
            is_gray = self.fitted_to["input_shape"][0] == 1
            is_tiny = bool(self.space.limits) and best.candidate.measure.parameters < _TINY_PARAMETERS
            wanted = count > 1 and ((is_simple and is_gray) or is_tiny)
        is_drawn = self._progress.augmentation.background is not None
        size = min(self.algorithm.sizes or [max(16, min(self._raw_side, 32 if is_drawn else 64) // 8 * 8)])
        return [Finalist(candidate=self.space.from_scratch(size), weights=None)] if wanted else []

    @cached_property
    def _halving(self) -> Halving:
        progress = self._progress
        if not progress.validating_count:
            affordable = _HALVING_PART * progress.seconds / (_VALIDATION_PASSES * self._pass_seconds)
            needed = max(2 * _FEWEST_TO_VALIDATE, self.fitted_to["num_classes"])
            progress.validating_count = int(max(needed, min(affordable, _MOST_VALIDATING)))
        validation = self._draw("val", progress.validating_count)
        return Halving(
            context=self.context,
            seed=self.seed,
            validation=validation,
            task=self._task(validation),
            device=self._device,
            batches=max(1, len(self.data.train) // self._batch_size),
            score=self._score,
            recipe=self._short_recipe,
            slowness=self._ranking.slowness,
            seconds_to_score=lambda candidate: progress.speed.seconds_for(candidate.work * len(validation)),
        )

    def _step_seconds(self, candidate: Candidate) -> float:
        return self._progress.speed.seconds_for(training_work(candidate) * self._batch_size)

    @property
    def _batch_size(self) -> int:
        return self.data.train.plan.settings.batch_size

    def _short_recipe(self, candidate: Candidate, steps: int, seconds: float) -> Sample:
        return self._recipe(candidate, max(1.0, min(steps, seconds / self._step_seconds(candidate))) * self._batch_size)

    def _recipe(self, candidate: Candidate, seen: float | None = None, may_blend: bool = False) -> Sample:
        conditions = Conditions(
            augmentation=self._progress.augmentation,
            epochs=self._ranking.epochs(candidate),
            images=len(self.data.train),
            seen=seen,
            may_blend=may_blend,
        )
        return hyperparameters(candidate, conditions)

    def _teacher(self, winner: Finalist, until: float) -> Probed | None:
        """Return a teacher for the winner, once its scores are stored, if there is a good one and time for that."""
        ranking, stopwatch = self._ranking, self._stopwatch
        seconds = self._teaching_time(until)
        if (teacher := choose_teacher(ranking, winner.probe_loss or math.inf, winner.loss, seconds)) is None:
            return None
        scores = score_images(ranking, teacher, self.data.everything, self._side, lambda: stopwatch.elapsed < until)
        if scores is None:
            return None
        StoredScores(scores, self._is_balanced).write(self.context.folder / SCORES_FILE)
        return teacher

    def _teaching_time(self, until: float) -> float:
        return min(until - self._stopwatch.elapsed, _TRANSFORMER_PART * self._whole_seconds)

    def _findings(self, finalists: list[Finalist], views: Views) -> list[str]:
        """Return the lines that tell the user what the search did and found."""
        harmless, lines = self._progress.augmentation, []
        if probed := self._ranking.found:
            lines.append(f"probed {len(probed):,} networks on {len(self._ranking.images):,} images")
        if self.files and self.algorithm.mirror == "auto":
            mirrors = "left to right" + (" and upside down" if harmless.vertical_mirror else "")
            harmful = "training does not mirror the images, since that was not found to keep their targets"
            lines.append(f"training mirrors the images {mirrors}" if harmless.horizontal_mirror else harmful)
        if not self.files:
            lines.append("there are no pretrained weights, so the network trains from scratch")
        elif all(finalist.probe_loss is None for finalist in finalists):
            lines.append("no pretrained network meets the limits, so the network trains from scratch")
        elif tuned := sum(bool(finalist.rounds) for finalist in finalists):
            lines.append(f"compared {tuned} finalists by a short training")
        if views != "single":
            lines.append("the model averages two views of an image; `views: single` would halve its latency")
        winner = finalists[0].candidate
        return [*lines, f"chose {winner}, with {winner.measure.parameters:,} parameters"]

    def _tick(self) -> None:
        """Report the best scores so far, as the epoch that stands for the part of the time that has passed."""
        progress = self._progress
        tuned = [finalist for finalist in progress.finalists if finalist.metrics]
        leaders = self._halving.best_first(tuned) if tuned else self._ranking.best_first()
        spent = self._stopwatch.elapsed - self._begun
        due = min(self._first_tick + int(TICKS * spent / self._whole_seconds), TICKS)
        if leaders and due >= self._ticks + _TICKS_A_REPORT:
            for _ in range(due - self._ticks):
                self._stopwatch.switch("train", lap=True)
            self.context.report(due - 1, leaders[0].metrics)
            self._ticks = due
