"""A new kind of problem: counting. The model gives the logarithm of a rate, and learns by the Poisson loss."""

import numpy as np
import torch
from scipy.stats import poisson

from vega import ClassFactory, ClassType, MetricBase, ProblemType


@ClassFactory.register(ClassType.PROBLEM)
class Counting(ProblemType):
    """The target is how often something happened. `coverage` is the width of the range given with a prediction."""

    target = "quantity"
    loss = "PoissonNLLLoss"
    metrics = ("PoissonDeviance",)

    def __init__(self, coverage: float = 0.9):
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must be between 0 and 1, not {coverage}")
        self.coverage = coverage

    def decode(self, outputs, target, every_class):
        rates = np.exp(outputs.reshape(len(outputs)))
        low, high = poisson.interval(self.coverage, rates)
        return {"prediction": rates.round(4), "at_least": low.astype(int), "at_most": high.astype(int)}

    def keeps_label(self, transform):
        """What is cropped or painted out of an image can no longer be counted."""
        return type(transform).__name__ not in ("RandomCrop", "RandomResizedCrop", "Cutout")

    def agreement(self, outputs, reference):
        return {"same_count": float((np.exp(outputs).round() == np.exp(reference).round()).mean())}

    def panel(self, target):
        return {"prediction": f"an expected count, with a range that holds {self.coverage:.0%} of Poisson counts"}


@ClassFactory.register(ClassType.METRIC)
class PoissonDeviance(MetricBase):
    """The mean deviance, which is to counts what the squared error is to other quantities."""

    __metric_name__ = "deviance"
    objective = "MIN"

    def reset(self):
        self.total, self.items = 0.0, 0

    def __call__(self, output, target):
        log_rates, counts = output.double().flatten(), target.double().flatten()
        if (counts < 0).any():
            raise ValueError("a count cannot be negative")
        self.total += float(2 * (torch.xlogy(counts, counts) - counts * log_rates - counts + log_rates.exp()).sum())
        self.items += len(counts)

    def summary(self):
        return self.total / self.items
