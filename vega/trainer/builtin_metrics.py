"""The built-in metrics. They keep their sums on the device until `summary`, so no batch makes the host wait.

The usual ones do without scikit-learn, whose import takes a tenth of a short budget.
"""

import importlib
import inspect
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from vega.config.binding import Count
from vega.config.diagnostics import suggestion
from vega.errors import SettingError
from vega.trainer.batches import class_scores, main_output
from vega.trainer.metrics import MetricBase

_EACH_AGAINST_THE_REST = ("roc_auc_score", "average_precision_score")


class Accuracy(MetricBase):
    """The fraction of items whose class is among the top k scores. A single score is read as a logit."""

    def __init__(self, topk: Count | Annotated[list[Count], Field(min_length=1)] = [1, 5]) -> None:  # noqa: B006
        self._topk = [topk] if isinstance(topk, int) else list(topk)
        self._names = ["accuracy", *(f"accuracy_top{k}" for k in self._topk if len(self._topk) > 1)]
        self.reset()

    def reset(self) -> None:
        self._hits: Any = 0
        self._items = 0

    def __call__(self, output: object, target: Tensor) -> None:
        scores = class_scores(output)
        if target.numel() != len(scores):
            raise ValueError(f"accuracy needs one class an item, got targets {list(target.shape)}; set trainer.metric")
        best = scores.topk(min(max(self._topk), scores.shape[1])).indices
        hits = (best == target.reshape(-1, 1)) & scores.isfinite().any(1, keepdim=True)
        self._hits = self._hits + torch.stack([hits[:, :k].sum() for k in self._topk])
        self._items += len(scores)

    def summary(self) -> dict[str, float]:
        fractions = [hits / self._items for hits in self._hits.tolist()]
        return dict(zip(self._names, [fractions[0], *fractions], strict=False))

    @property
    def objective(self) -> dict[str, str]:
        return dict.fromkeys(self._names, "MAX")


class TopK(Accuracy):
    """The fraction of items whose class is among the top `k` scores, as `top_<k>`."""

    def __init__(self, k: Count = 5) -> None:
        super().__init__(k)
        self._names = [f"top_{k}"]


class LogLoss(MetricBase):
    """The mean negative logarithm of the probability that was given to the true class."""

    __metric_name__ = "log_loss"
    objective = "MIN"

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._total: Tensor | float = 0.0
        self._items = 0

    def __call__(self, output: object, target: Tensor) -> None:
        losses = torch.nn.functional.cross_entropy(class_scores(output), target.reshape(-1).long(), reduction="none")
        self._total = self._total + losses.double().sum()
        self._items += len(losses)

    def summary(self) -> float:
        return float(self._total) / self._items


class _MeanOverClasses(MetricBase):
    """A metric that averages a value over each class's items, and then over the classes that occur."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._sums: Any = 0  # a row for each class: the sum of its values, and the count of its items

    def __call__(self, output: object, target: Tensor) -> None:
        scores, classes = class_scores(output), target.reshape(-1).long()
        if len(classes) != len(scores):
            raise ValueError(f"{self.__metric_name__} needs one class an item, got targets {list(target.shape)}")
        values = self._values(scores, classes).double()
        rows = torch.stack([values, torch.ones_like(values)], 1)
        self._sums = self._sums + rows.new_zeros(scores.shape[1], 2).index_add_(0, classes, rows)

    def summary(self) -> float:
        sums, counts = self._sums[self._sums[:, 1] > 0].T
        return float((sums / counts).mean())

    def _values(self, scores: Tensor, classes: Tensor) -> Tensor:
        raise NotImplementedError


class BalancedAccuracy(_MeanOverClasses):
    """The mean of the recalls of the classes that occur, so that a rare class counts as much as a common one."""

    __metric_name__ = "balanced_accuracy"
    objective = "MAX"

    def _values(self, scores: Tensor, classes: Tensor) -> Tensor:
        return (scores.argmax(1) == classes) & ~scores.isnan().any(1)


class BalancedLogLoss(_MeanOverClasses):
    """The mean, over the classes that occur, of the log loss of each one's items."""

    __metric_name__ = "balanced_log_loss"
    objective = "MIN"

    def _values(self, scores: Tensor, classes: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(scores, classes, reduction="none")


class _WholeSplit(MetricBase):
    """A metric that keeps every batch, because it needs all outputs at once."""

    objective = "MAX"

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._batches: list[tuple[Tensor, Tensor]] = []

    def __call__(self, output: object, target: Tensor) -> None:
        self._batches.append((main_output(output), target))

    def summary(self) -> float:
        outputs, targets = (torch.cat(parts).cpu() for parts in zip(*self._batches, strict=True))
        return float(self._score(outputs.double(), targets)) if outputs.isfinite().all() else float("nan")

    def _score(self, outputs: Tensor, targets: Tensor) -> Any:
        raise NotImplementedError


class MeanSquaredError(_WholeSplit):
    """The mean of the squared errors."""

    __metric_name__ = "mse"
    objective = "MIN"

    def _score(self, outputs: Tensor, targets: Tensor) -> Any:
        return (outputs - targets.reshape(outputs.shape)).square().mean()


class RootMeanSquaredError(MeanSquaredError):
    """The square root of the mean of the squared errors, which is in the target's own units."""

    __metric_name__ = "rmse"

    def _score(self, outputs: Tensor, targets: Tensor) -> Any:
        return super()._score(outputs, targets).sqrt()


class MeanAbsoluteError(MeanSquaredError):
    """The mean of the absolute errors."""

    __metric_name__ = "mae"

    def _score(self, outputs: Tensor, targets: Tensor) -> Any:
        return (outputs - targets.reshape(outputs.shape)).abs().mean()


class F1(_WholeSplit):
    """The F1 score: by default of the second class if there are two, and else the mean over the classes."""

    __metric_name__ = "f1"

    def __init__(self, average: Literal["binary", "macro", "micro", "weighted"] | None = None) -> None:
        super().__init__()
        self._average = average

    def _score(self, outputs: Tensor, targets: Tensor) -> Any:
        scores = class_scores(outputs)
        average = self._average or ("binary" if scores.shape[1] == 2 else "macro")
        return _sklearn().f1_score(targets.reshape(-1).long(), scores.argmax(1), average=average, zero_division=0)


class R2Score(_WholeSplit):
    """The coefficient of determination, R squared."""

    __metric_name__ = "r2score"

    def _score(self, outputs: Tensor, targets: Tensor) -> Any:
        true, found = (each.reshape(len(outputs), -1).double() for each in (targets, outputs))
        unexplained, total = (found - true).square().sum(0), (true - true.mean(0)).square().sum(0)
        scores = torch.where(total > 0, 1 - unexplained / total, (unexplained == 0).double())
        return scores.mean() if len(true) > 1 else float("nan")


class Auc(_WholeSplit):
    """The area under the ROC curve; with more than two classes, the mean of each against the rest."""

    __metric_name__ = "auc"

    def _score(self, outputs: Tensor, targets: Tensor) -> Any:
        probabilities, labels = class_scores(outputs).double().softmax(1), targets.reshape(-1).long()
        if len(present := labels.unique().tolist()) < 2:
            return float("nan")
        return sum(_area_under_roc(probabilities[:, own], labels == own) for own in present) / len(present)


def _area_under_roc(scores: Tensor, is_positive: Tensor) -> float:
    """Return the chance that a positive item scores above a negative one. Ties count as half."""
    negatives, positives = scores[~is_positive].sort().values, scores[is_positive]
    below = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return int(below.sum()) / (2 * len(negatives) * len(positives))


class MeanAveragePrecision(_WholeSplit):
    """For items with several labels: the mean, over the labels that occur, of each one's average precision."""

    __metric_name__ = "mean_ap"

    def _score(self, outputs: Tensor, targets: Tensor) -> Any:
        applies = targets.reshape(outputs.shape) > 0.5
        occurs = applies.any(0)
        if not occurs.any():
            return float("nan")
        return _sklearn().average_precision_score(applies[:, occurs], outputs[:, occurs])


class SklearnMetrics(_WholeSplit):
    """The function `name` of sklearn.metrics, with any further arguments that it takes."""

    def __init__(self, name: str, **arguments: Any) -> None:
        super().__init__()
        known = [known for known in dir(_sklearn()) if known.endswith(("_score", "_loss", "_error", "_corrcoef"))]
        if name not in known:
            raise SettingError("name", f"sklearn.metrics has no '{name}'{suggestion(name, known)}")
        self.__metric_name__: str = name
        self.objective = "MIN" if name.endswith(("_loss", "_error", "davies_bouldin_score")) else "MAX"
        self._arguments = arguments

    def _score(self, outputs: Tensor, targets: Tensor) -> Any:
        function = getattr(_sklearn(), self.__metric_name__)
        if targets.is_floating_point():
            return function(targets.reshape(outputs.shape), outputs, **self._arguments)
        name, scores = self.__metric_name__, class_scores(outputs).double()
        probabilities, classes = scores.softmax(1), list(range(scores.shape[1]))
        if name == "hinge_loss":
            per_class = scores[:, 1] - scores[:, 0] if len(classes) == 2 else scores
        elif any(word in name for word in ("auc", "log_loss", "brier", "average_precision", "top_k")):
            per_class = probabilities[:, 1] if len(classes) == 2 else probabilities
        else:
            return function(targets, probabilities.argmax(1), **self._arguments)
        arguments = self._arguments
        is_multiclass = len(classes) > 2 and targets.numel() == len(targets)
        if name in _EACH_AGAINST_THE_REST and is_multiclass and arguments.get("multi_class") != "ovo":
            # A class that the split lacks has no curve, so it is left out of the mean.
            if len(present := targets.unique().long()) < 2:
                return float("nan")
            return function(targets.reshape(-1, 1) == present, probabilities[:, present], **arguments)
        # Without `labels`, scikit-learn counts the classes in the split, which may lack some.
        if "labels" in inspect.signature(function).parameters:
            arguments = {"labels": classes} | arguments
        return function(targets, per_class, **arguments)


def _sklearn() -> Any:
    return importlib.import_module("sklearn.metrics")
