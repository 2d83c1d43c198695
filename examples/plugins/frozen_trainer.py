"""A trainer class. For a function as the trainer, see ../function."""

from vega import ClassFactory, ClassType, Trainer


@ClassFactory.register(ClassType.TRAINER)
class FrozenTrainer(Trainer):
    """Train only the weights whose names start with `trainable`."""

    def __init__(self, trainable: str, **kwargs):
        super().__init__(**kwargs)
        self.trainable = trainable

    def build(self):
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad = name.startswith(self.trainable)
        super().build()
