"""Following the schedule of optimiser values that population-based training found."""

from vega.config.dotted import flatten
from vega.trainer.callbacks import Callback, Logs

_PREFIX = "trainer.optimizer.params."


class PbtTrainerCallback(Callback):
    """Replay `trainer.all_configs`, giving each round an equal share of the epochs. Added by itself where needed."""

    _round: int | None = None

    def before_epoch(self, epoch: int, logs: Logs = None) -> None:
        rounds = self.trainer.config.get("all_configs") or {}
        current = min(epoch * len(rounds) // self.trainer.epochs, len(rounds) - 1)
        if rounds and current != self._round:
            self._round, values = current, flatten(rounds[sorted(rounds, key=int)[current]])
            self.trainer._retune({key.removeprefix(_PREFIX): v for key, v in values.items() if key.startswith(_PREFIX)})
