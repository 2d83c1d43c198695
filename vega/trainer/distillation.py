"""Knowledge distillation: learning from a teacher's outputs as well as the labels (Hinton, Vinyals and Dean, 2015)."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from vega.config.binding import Fraction, Positive
from vega.config.node import Node, Origin
from vega.errors import InputError
from vega.networks.assembly import build_alone, main_tensor
from vega.networks.layers import DataShape
from vega.networks.measure import show
from vega.networks.weights import load_weights
from vega.report.models import find_model
from vega.seeding import PrivateRandomness


@dataclass(frozen=True, kw_only=True)
class Distillation:
    """The settings of `trainer.distill`, with the methods that load the teacher and compute the distillation loss."""

    teacher: str  # a step's output folder, or a model's file in one
    weight: Fraction = 0.5  # of the teacher's part of the loss
    temperature: Positive = 2.0

    def load_teacher(self, student: DataShape) -> nn.Module:
        """Load the teacher for evaluation. It must have been trained on data like the student's."""
        model = find_model(Path(self.teacher))
        if model.weights is None or not model.desc:
            raise InputError(f"the teacher in {self.teacher} has no {'weights' if model.desc else 'description'}")
        if model.fitted_to:
            _require_same_data(DataShape.from_json(model.fitted_to), student)
        with PrivateRandomness(0).active():
            teacher = build_alone(Node.of(model.desc, Origin(self.teacher)), model.fitted_to or student.to_json())
        load_weights(teacher, model.weights)
        return teacher.eval().requires_grad_(False)

    def blend(self, loss: Tensor, output: object, teachers_output: object, classes_compete: bool) -> Tensor:
        """Return the weighted mean of the student's own loss and its distance from the teacher's output."""
        scores, taught = main_tensor(output).float(), main_tensor(teachers_output).float()
        if classes_compete and scores.dim() == 2 and scores.shape[1] > 1:
            ours, theirs = ((each / self.temperature).log_softmax(1) for each in (scores, taught))
            gap = nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True) * self.temperature**2
        else:  # regression or multi-label outputs, whose values a softmax would distort
            gap = nn.functional.mse_loss(scores, taught.reshape(scores.shape))
        return torch.lerp(loss.float(), gap, self.weight)


def _require_same_data(teacher: DataShape, student: DataShape) -> None:
    """Raise InputError unless outputs, channels and categories agree. Images may differ in size."""
    traits = [(shape.num_classes, (shape.input_shape or ())[:1], shape.categories) for shape in (teacher, student)]
    if traits[0] != traits[1]:
        told = [f"{show(shape.input_shape or ())} with {shape.num_classes} outputs" for shape in (teacher, student)]
        raise InputError(f"the teacher was trained on other data: {told[0]}, but here it is {told[1]}")
