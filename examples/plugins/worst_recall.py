"""A metric."""

from collections import Counter

from vega import ClassFactory, ClassType, MetricBase


@ClassFactory.register(ClassType.METRIC)
class WorstRecall(MetricBase):
    __metric_name__ = "worst_recall"
    objective = "MAX"

    def reset(self):
        self.seen, self.found = Counter(), Counter()

    def __call__(self, output, target):
        self.seen.update(target.tolist())
        self.found.update(target[output.argmax(1) == target].tolist())

    def summary(self):
        return min(self.found[label] / count for label, count in self.seen.items())
