"""What a metric's name says about whether lower or higher values are better.

The last word that names a measure decides, as `loss` does in `dice_loss_val`. A name that could be read both ways has
no known direction, and the caller must ask for one.
"""

import re

from vega.report.records import Direction

# None for a metric that does not declare its direction.
DeclaredDirections = dict[str, Direction | None]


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
    "cross entropy": "min",
    "weight bits": "min",
    "bit operations": "min",
    "peak memory bytes": "min",
    "samples per second": "max",
    "explained variance": "max",
    "f 1": "max",
    "r 2": "max",
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")


def known_direction(name: str) -> Direction | None:
    """Return the direction that a metric of this name has by common usage, or None if the name does not settle it."""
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
