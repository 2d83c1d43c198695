"""The objective of `vega.optimize` as a function trainer."""

import inspect
import itertools
from collections.abc import Iterator

from vega.config.binding import REQUIRED, signature_of
from vega.errors import TrialFailed
from vega.registry.objects import GivenObject
from vega.trainer.function import Trial

NEEDS_EPOCHS = "an objective that yields a result after each epoch needs `epochs`, the length of a whole trial"


class ObjectiveTrainer(GivenObject):
    """Calls `objective(hps)` or `objective(hps, trial)`. If that yields, each value is one epoch's result."""

    def __call__(self, trial: Trial) -> object:  # type: ignore[override]
        second = next(itertools.islice(signature_of(self.value).options.values(), 1, None), None)
        takes_trial = second is not None and (second.default is REQUIRED or second.name == "trial")
        returned = self.value(trial.hps, trial) if takes_trial else self.value(trial.hps)
        if not inspect.isgenerator(returned):
            return returned
        try:
            _follow(returned, trial)
        except StopIteration as early_end:
            return early_end.value
        finally:
            returned.close()
        return None


def _follow(results: Iterator[object], trial: Trial) -> None:
    """Report what a generator yields. Its state cannot be saved, so after a pause it runs its first epochs again."""
    for _ in range(trial.epochs.start):
        next(results)
    for epoch in trial.epochs:
        trial.report(epoch, next(results))
    if trial.is_whole:  # so the code after its loop runs too
        next(results)
        raise TrialFailed(f"the objective yields more than {trial.total_epochs} times; set `epochs` to their number")
