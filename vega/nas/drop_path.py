"""The schedule by which a DARTS network is trained once it has been found."""

from vega.networks.torch_modules import DropPath
from vega.trainer.callbacks import Callback, Logs


class DartsFullTrainerCallback(Callback):
    """Raises a DartsNetwork's `drop_path_prob` from 0 over the epochs, as the paper's retraining does."""

    needs_torch = True

    def before_epoch(self, epoch: int, logs: Logs = None) -> None:
        for part in self.trainer.model.modules():
            if isinstance(part, DropPath):
                part.rate = part.full_rate * epoch / self.trainer.epochs
