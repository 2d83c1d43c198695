"""Two function trainers: one that returns its result, and one that trains by epochs and can be resumed."""

import json
import random

from vega import ClassFactory, ClassType


@ClassFactory.register(ClassType.TRAINER)
def bowl(trial):
    return {"loss": (trial.hps["x"] - 1) ** 2}


@ClassFactory.register(ClassType.TRAINER)
def descend(trial, noise: float = 0.1):
    """Noisy gradient descent on the same bowl. `noise` is a key of the trainer section."""
    state = trial.dir / "position.json"
    x = json.loads(state.read_text()) if trial.epochs.start else -4.0
    for epoch in trial.epochs:
        x -= trial.hps["lr"] * (2 * (x - 1) + random.gauss(0, noise))
        state.write_text(json.dumps(x))
        trial.report(epoch, loss=(x - 1) ** 2)
