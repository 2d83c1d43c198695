"""A callback, with a key of its own in the trainer section and state that survives an interruption."""

from vega import Callback, ClassFactory, ClassType


@ClassFactory.register(ClassType.CALLBACK)
class Patience(Callback):
    """Stop after `trainer.patience` validations without a new best."""

    trainer_keys = ("patience",)
    waited = 0

    def after_valid(self, logs=None):
        self.waited = 0 if logs["best_changed"] else self.waited + 1
        self.trainer.should_stop = self.waited >= self.trainer.config.patience

    def state_dict(self):
        return {"waited": self.waited}

    def load_state_dict(self, state):
        self.waited = state["waited"]
