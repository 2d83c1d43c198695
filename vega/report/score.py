"""How good a task's final model is: its figure on held-out items, with an interval and the trivial baseline."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vega.report.assessment import Assessment, read_assessment
from vega.report.intervals import Interval, mean_ap_interval, mean_recall_interval, proportion_interval
from vega.report.item_results import ImageResults, ItemResults, read_item_results
from vega.report.ranking import is_finite, main_metric
from vega.report.records import Metrics, StepRecord, TrialRecord, passed_on
from vega.report.server import ReportServer
from vega.report.store import RecordStore
from vega.report.text import counted, is_fraction, show_metric

_Made = tuple[StepRecord, TrialRecord]
_FEW_TO_SCORE = 5  # test items of one class
_SAME = 1e-4  # a user's own metric may have the name of ours, and then it is no whole number of items
_IN_WORDS = {"balanced_accuracy": "balanced accuracy", "log_loss": "log loss", "r2score": "R²"}
_IN_WORDS |= {name: name.upper() for name in ("auc", "f1", "rmse", "mae", "psnr", "ssim")}
_IN_WORDS |= {"miou": "mean IoU", "map": "mAP", "map50": "mAP at IoU 0.5"}
_KNOWN_BASELINES = {"r2score": (0.0, "Always answering the mean"), "auc": (0.5, "Guessing")}


@dataclass(frozen=True, kw_only=True)
class Score:
    """The main metric of the final model or, where that has no figure of its own, of the model that it was made of."""

    metric: str  # without `test_`
    value: float
    step: str  # whose model was scored
    performance: Metrics  # all the figures of that model
    split: str | None = None  # "test", "cross-validated" or "validation"; None for a function or a script
    items: int | None = None  # that it was measured on
    interval: Interval | None = None  # 95%
    baseline: float | None = None  # the score of a model that ignores its input
    baseline_name: str = ""  # what that model does, as the start of a sentence
    results: ItemResults | None = None  # class by class, and the worst mistakes
    images: ImageResults | None = None  # in their place for a dense problem
    are_results_unquantized: bool = False  # `results` are from before a quantization, and `value` is from after it
    assessment: Assessment | None = None  # of an ensemble

    @property
    def label(self) -> str:
        """The split and the metric in words, as in `test balanced accuracy`."""
        return f"{self.split} {self.metric_in_words}" if self.split else self.metric_in_words

    @property
    def metric_in_words(self) -> str:
        """The metric as people write it."""
        return _IN_WORDS.get(self.metric, self.metric)

    @property
    def shown_interval(self) -> str | None:
        """The interval as text. It is rounded outward, so that it never claims a certain 100%."""
        if self.interval is None:
            return None
        low, high = self.interval
        if not is_fraction(self.metric, self.value):
            return f"95% interval {show_metric(self.metric, low)} to {show_metric(self.metric, high)}"
        return f"95% interval {math.floor(low * 1000) / 1000:.1%} to {math.ceil(high * 1000) / 1000:.1%}"

    @property
    def context(self) -> str:
        """Sentences on how many items the figure rests on, and on what the trivial baseline scores."""
        sentences = [f"Measured on {self.shown_items}."] if self.items else []
        if self.split == "validation":
            sentences.append("The model was chosen on the validation data, so it may do worse on new data.")
        elif self.split == "cross-validated":
            sentences.append("Each was scored by models that had not trained on it.")
        if self.results and self.results.target == "class":
            support = self.results.support
            if absent := sum(not count for count in support):
                sentences.append(f"It says nothing about the {absent:,} of {len(support):,} classes that have none.")
            elif self.metric == "balanced_accuracy" and min(support) < _FEW_TO_SCORE:
                sentences.append(f"Each class counts equally, and the rarest has only {min(support)}.")
        if self.baseline is not None:
            sentences.append(f"{self.baseline_name} would score {show_metric(self.metric, self.baseline)}.")
        if self.assessment and (results := self.results) and results.target == "class" and self.metric != "accuracy":
            commonest = results.support.index(max(results.support))
            right, trivial = sum(results.correct) / results.items, results.support[commonest] / results.items
            always = f"always answering '{results.classes[commonest][:60]}'"
            sentences.append(f"Its answer is right for {right:.1%}, and {always} would be for {trivial:.1%}.")
        return " ".join(sentences)

    @property
    def shown_items(self) -> str:
        """How many items the figure rests on, as in `250 test items`."""
        return counted(self.items or 0, "held-out item" if self.split == "cross-validated" else f"{self.split} item")


def score_of(reports: ReportServer, step: StepRecord, final: TrialRecord) -> tuple[Score | None, str | None]:
    """Return the score of a step's model, if it has one, and a caveat if that is not the model's own."""
    history = list(_history(reports.store, step, final))
    if _is_tested(final) or "test" not in final.fitted_to.get("seen", {}):
        return _score(reports, history), None
    tested = list(itertools.dropwhile(lambda made: not _is_tested(made[1]), history))
    if not tested or (score := _score(reports, tested)) is None:
        return None, "This model has trained on the test items, so it has no test figure."
    caveat = (
        f"The test figures are those of the model after the step '{score.step}'. It then trained on the test items "
        "too, so none are left to score the final model on."
    )
    if _is_quantized(final) and not _is_quantized(tested[0][1]):
        same = final.performance.get("same_class")
        agreement = f", which changed its answer on {1 - same:.1%} of the items checked" if same is not None else ""
        caveat += f" After that it was quantized{agreement}."
    return score, caveat


def _history(store: RecordStore, step: StepRecord, trial: TrialRecord) -> Iterator[_Made]:
    """Yield the steps that have made a model, the latest first, each with its record of the model."""
    yield step, trial
    # A search gives its trials numbers of their own, and other steps keep the number of their input model.
    if step.input_step and not step.searches and (earlier := store.trial(step.input_step, trial.id)):
        made = _history(store, store.step(step.input_step), earlier)
        yield from ((source, record) for source, record in made if not passed_on(source.message))


def _is_tested(trial: TrialRecord) -> bool:
    return any(name.startswith("test_") for name in trial.performance)


def _is_quantized(trial: TrialRecord) -> bool:
    return "quantization" in trial.fitted_to


def _score(reports: ReportServer, history: Sequence[_Made]) -> Score | None:
    """Return the score of the first model in `history`."""
    step, trial = history[0]
    main = main_metric(trial.performance, step.objectives)
    if main is None or not is_finite(trial.performance.get(main[0])):
        return None
    metric = main[0].removeprefix("test_")
    score = Score(metric=metric, value=trial.performance[main[0]], step=step.name, performance=trial.performance)
    assert reports.folder is not None
    if (found := read_assessment(folder := reports.folder.step_output(step.name), trial.id)) and found.metric == metric:
        interval = (found.interval[0], found.interval[1]) if found.interval else None
        score = _with_results(replace(score, split=found.split, items=found.items), read_item_results(folder, trial.id))
        exact = _judged(score).interval  # which stays wide where there is hardly a mistake
        own = {"baseline": found.baseline, "baseline_name": found.baseline_name, "assessment": found}
        return replace(score, interval=exact or interval, **own)  # type: ignore[arg-type]
    if metric == main[0]:
        return replace(score, split="validation") if trial.fitted_to else score
    results = _item_results(reports, step, trial)
    if results is None and _is_quantized(trial) and len(history) > 1:
        results = _item_results(reports, *history[1])
        score = replace(score, are_results_unquantized=results is not None)
    score = replace(score, split="test", items=results.items if results else step.samples.get("test"))
    return _judged(_with_results(score, results))


def _with_results(score: Score, results: ItemResults | ImageResults | None) -> Score:
    return replace(score, images=results) if isinstance(results, ImageResults) else replace(score, results=results)


def _item_results(reports: ReportServer, step: StepRecord, trial: TrialRecord) -> ItemResults | ImageResults | None:
    assert reports.folder is not None
    folder = reports.folder.step_output(step.name)
    return read_item_results(folder, trial.id) if _is_tested(trial) else None


def _judged(score: Score) -> Score:
    """Add the interval and the baseline to a test score, as far as the metric and the stored counts give them."""
    results, items = score.results, score.items
    if score.metric in _KNOWN_BASELINES:
        baseline, name = _KNOWN_BASELINES[score.metric]
        return replace(score, baseline=baseline, baseline_name=name)
    if not (items and is_fraction(score.metric, score.value)):
        return score
    if score.metric.startswith(("accuracy", "top_")) and abs(score.value - round(score.value * items) / items) < _SAME:
        score = replace(score, interval=proportion_interval(round(score.value * items), items))
    if results is None or not any(results.support):
        return score
    support = [count for count in results.support if count]
    if (results.target, score.metric) == ("class", "accuracy"):
        commonest = results.classes[results.support.index(max(support))]
        return replace(score, baseline=max(support) / items, baseline_name=f"Always answering '{commonest[:60]}'")
    if (results.target, score.metric) == ("class", "balanced_accuracy"):
        recalls = [hits / count for hits, count in zip(results.correct, results.support, strict=True) if count]
        correct = [recall * count for recall, count in zip(_with_mean(recalls, score.value), support, strict=True)]
        interval, baseline = mean_recall_interval(correct, support), 1 / len(support)
    elif (results.target, score.metric) == ("labels", "mean_ap"):
        interval, baseline = mean_ap_interval(score.value, results), statistics.fmean(support) / items
    else:
        return score
    return replace(score, interval=interval, baseline=baseline, baseline_name="Always giving the same answer")


def _with_mean(recalls: list[float], wanted: float) -> list[float]:
    """Scale the hits or the misses so that the recalls have this mean, as those from before a quantization may not."""
    mean = statistics.fmean(recalls)
    if wanted > mean:
        return [1 - (1 - recall) * (1 - wanted) / (1 - mean) for recall in recalls]
    return [recall * wanted / mean for recall in recalls] if wanted < mean else recalls
