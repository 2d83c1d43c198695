"""Which results are best, and whether a metric's name says that lower or higher values are better."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence

from vega.config.limits import parse_bound
from vega.report.records import Direction, Metrics, Objectives, Status, TrialRecord

# None for a metric that does not declare its direction.
DeclaredDirections = dict[str, Direction | None]


def main_metric(performance: Metrics, objectives: Objectives) -> tuple[str, Direction | None] | None:
    """Return the metric to show first, with its direction. It is the test split's if there is one, as after a refit."""
    tested = (name.removeprefix("test_") for name in performance if name.startswith("test_"))
    if (name := next(itertools.chain(objectives, tested, performance), None)) is None:
        return None
    return f"test_{name}" if f"test_{name}" in performance else name, objectives.get(name) or known_direction(name)


def is_finite(value: object) -> bool:
    """Tell whether a value is a finite number. A result that is not can never be the best."""
    return isinstance(value, int | float) and math.isfinite(value)


def costs(performance: Metrics, objectives: Objectives) -> tuple[float, ...] | None:
    """Return the objectives' values, signed so that lower is better, or None if one is unusable."""
    if not all(is_finite(performance.get(name)) for name in objectives):
        return None
    return tuple(performance[name] if way == "min" else -performance[name] for name, way in objectives.items())


def rank_key(performance: Metrics, objectives: Objectives) -> tuple[float, ...]:
    """Return a sort key that puts the best result first and, among equals, the smaller model."""
    return (*(costs(performance, objectives) or [math.inf] * len(objectives)), performance.get("parameters") or 0)


def pareto_front(
    trials: Iterable[TrialRecord], objectives: Objectives, constraints: Sequence[str] = ()
) -> list[TrialRecord]:
    """Return the Pareto front of the finished trials that meet the constraints, best first. Of ties, one is kept."""
    usable = [t for t in trials if t.status is Status.FINISHED and costs(t.performance, objectives) is not None]
    for bound in map(parse_bound, constraints):
        usable = [trial for trial in usable if bound.holds(trial.performance.get(bound.name))]
    front: list[tuple[tuple[float, ...], TrialRecord]] = []
    for trial in sorted(usable, key=lambda trial: (rank_key(trial.performance, objectives), trial.id)):
        cost = rank_key(trial.performance, objectives)[:-1]
        # The newest member is likeliest to dominate, and with two objectives it decides alone.
        rivals = front[-1:] if len(objectives) <= 2 else reversed(front)
        if not any(all(a <= b for a, b in zip(other, cost, strict=True)) for other, _ in rivals):
            front.append((cost, trial))
    return [trial for _, trial in front]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOWER_IS_BETTER = _words(
    """loss logloss crossentropy nll error err mse rmse mae mape smape wape msle rmsle deviance brier perplexity ppl
    wer cer fid regret cost latency runtime seconds flops macs params parameters"""
)
_HIGHER_IS_BETTER = _words(
    """accuracy acc auc auroc auprc rocauc fscore precision recall sensitivity specificity iou miou dice map
    psnr ssim bleu rouge ndcg mrr kappa mcc reward gain fitness throughput"""
)
# These say which data or which variant a value is of, and leave its direction alone.
_QUALIFIERS = _words(
    "val valid validation eval dev test train mean avg best final macro micro weighted top at rate score ms"
)
# These turn a measure round, or make another measure of it, as in `neg_log_loss` and `time_to_accuracy`.
_MODIFIERS = _words("neg negative negated minus inv inverse per to in of vs delta diff drop gap std var saved")
_WHOLE_NAMES: dict[str, Direction] = {
    **dict.fromkeys(["cross entropy", "weight bits", "bit operations", "peak memory bytes"], "min"),
    **dict.fromkeys(["samples per second", "explained variance", "f 1", "r 2"], "max"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")


def known_direction(name: str) -> Direction | None:
    """Infer from a metric's name whether to minimize or maximize it. Return None if the name does not settle that.

    The last word that names a measure decides, as `loss` does in `dice_loss_val`.
    """
    # Capitals may part words, as in `ValLoss`, or be part of one, as in `mIoU`.
    readings = ([word.lower() for word in _WORD.findall(spelling)] for spelling in (name.lower(), name))
    return next(filter(None, map(_direction_of, readings)), None)


def _direction_of(words: list[str]) -> Direction | None:
    if not _MODIFIERS.isdisjoint(words) and " ".join(words) not in _WHOLE_NAMES:
        return None
    for end in range(len(words), 0, -1):
        last = words[end - 1]
        endings = (" ".join(words[start:end]) for start in range(end))
        if found := next(filter(None, map(_WHOLE_NAMES.get, endings)), None):
            return found
        if last in _LOWER_IS_BETTER:
            return "min"
        if last in _HIGHER_IS_BETTER:
            return "max" if _LOWER_IS_BETTER.isdisjoint(words) else None
        if last not in _QUALIFIERS and not last.isdecimal():
            return None
    return "max" if "score" in words or "top" in words else None
