"""Knowledge distillation: learning from a teacher's outputs as well as the labels (Hinton, Vinyals and Dean, 2015)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from vega.config.binding import Fraction, Positive
from vega.config.node import Node, Origin
from vega.datasets.splits import Split
from vega.errors import InputError
from vega.networks.assembly import build_alone, call, main_tensor
from vega.networks.layers import DataShape
from vega.networks.measure import show
from vega.networks.torch_folding import folded
from vega.networks.weights import load_weights, read_tensors, write_tensors
from vega.report.models import find_model
from vega.seeding import PrivateRandomness
from vega.trainer.class_balance import BalancedSoftmaxLoss
from vega.trainer.lineage import BALANCED

_TASK_FOLDER = "{local_base_path}/"


@dataclass(frozen=True, kw_only=True)
class Distillation:
    """The settings of `trainer.distill`, with the methods that load the teacher and compute the distillation loss."""

    teacher: str  # a step's output folder, or a model's file in one
    scores: str | None = None  # a file of `StoredScores`, which spares the teacher's passes
    weight: Fraction = 0.5  # of the teacher's part of the loss
    temperature: Positive = 2.0

    def located(self, task: Path | None, weights: Path | None) -> Self:
        """Return these settings with `{local_base_path}` resolved, which a stored hyperparameter may still hold.

        It means the task whose output the student's `weights` are, if that has the teacher, or else the running task.
        """

        def locate(path: str) -> str:
            if not path.startswith(_TASK_FOLDER):
                return path
            inside = path.removeprefix(_TASK_FOLDER)
            root = next((root for root in (weights.parents[2:3] if weights else ()) if (root / inside).exists()), task)
            return str(root / inside) if root else path

        return replace(self, teacher=locate(self.teacher), scores=self.scores and locate(self.scores))

    def load_teacher(self, student: DataShape) -> tuple[nn.Module, Mapping[str, Any]]:
        """Load the teacher for evaluation, with its `fitted_to`. It must know data like the student's."""
        model = find_model(Path(self.teacher))
        if model.weights is None or not model.desc:
            raise InputError(f"the teacher in {self.teacher} has no {'weights' if model.desc else 'description'}")
        if model.fitted_to:
            _require_same_data(DataShape.from_json(model.fitted_to), student)
        with PrivateRandomness(0).active():
            teacher = build_alone(Node.of(model.desc, Origin(self.teacher)), model.fitted_to or student.to_json())
        load_weights(teacher, model.weights)
        return folded(teacher, channels_last=False), model.fitted_to  # a user's own may fail in that layout

    def blend(self, loss: Tensor, output: object, teachers_output: object, classes_compete: bool) -> Tensor:
        """Return the weighted mean of the student's own loss and its distance from the teacher's output."""
        scores, taught = main_tensor(output).float(), main_tensor(teachers_output).float()
        if classes_compete and scores.dim() == 2 and scores.shape[1] > 1:
            ours, theirs = ((each / self.temperature).log_softmax(1) for each in (scores, taught))
            gap = nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True) * self.temperature**2
        else:  # regression or multi-label outputs, whose values a softmax would distort
            gap = nn.functional.mse_loss(scores, taught.reshape(scores.shape))
        return torch.lerp(loss.float(), gap, self.weight)


class Teacher:
    """Scores a student's batches, after giving images the size and the normalization that it was trained with."""

    def __init__(
        self, module: nn.Module, fitted_to: Mapping[str, Any], student: DataShape, preprocessing: Mapping[str, Any]
    ) -> None:
        self._module, self._is_balanced = module, bool(fitted_to.get(BALANCED))
        self.lay_out: Callable[[object], object] = lambda inputs: inputs  # in the module's memory layout
        own = tuple(fitted_to.get("input_shape") or ())
        self._size = own[1:] if len(own) == 3 and own != student.input_shape else None
        self._rescaling: tuple[Tensor, Tensor] | None = None
        if len(own) == 3 and "transforms" in preprocessing and "transforms" in fitted_to.get("preprocessing", {}):
            (mean, std), (own_mean, own_std) = map(_normalization, (preprocessing, fitted_to["preprocessing"]))
            if (mean != own_mean).any() or (std != own_std).any():
                self._rescaling = std / own_std, (mean - own_mean) / own_std

    def own_inputs(self, inputs: object) -> object:
        """Return a student's inputs as the teacher takes them."""
        if not (isinstance(inputs, Tensor) and inputs.dim() == 4 and inputs.is_floating_point()):
            return inputs
        images = inputs
        if self._rescaling:
            factor, shift = (each.to(images.device) for each in self._rescaling)
            images = images * factor + shift
        if self._size:
            shrinks = self._size[0] < images.shape[2] or self._size[1] < images.shape[3]
            images = nn.functional.interpolate(images, self._size, mode="bilinear", antialias=shrinks)
        return images

    def scores(self, inputs: object, students_loss: BalancedSoftmaxLoss | None) -> Tensor:
        """Return the scores for the student to match. Under a balanced loss, those hold no class frequencies."""
        with torch.inference_mode():
            scores = main_tensor(call(self._module, self.lay_out(self.own_inputs(inputs))))
        scores = scores.to(torch.float32, copy=True)  # autograd cannot keep a tensor that inference mode has made
        return scores if self._is_balanced else _without_frequencies(scores, students_loss)


@dataclass(frozen=True)
class StoredScores:
    """A teacher's scores for the items as they are without augmentation, by the digest of each source of items."""

    tables: Mapping[str, Tensor]  # a row for each item, which holds NaN if it has not been scored
    is_balanced: bool

    def write(self, path: Path) -> None:
        """Store the scores in a file."""
        write_tensors(path, {"tables": dict(self.tables), "is_balanced": self.is_balanced})

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the scores that `write` has stored."""
        if not isinstance(stored := read_tensors(path), dict) or stored.keys() != {"tables", "is_balanced"}:
            raise InputError(f"{path} does not hold a teacher's scores, as a SubnetworkSearch stores them")
        return cls(**stored)

    def of(self, split: Split, students_loss: BalancedSoftmaxLoss | None, device: torch.device) -> Tensor | None:
        """Return scores as `Teacher` does, in the rows that `Loader.items_in` names, or None if an item has none."""
        tables = []
        for part in split.parts:
            if (table := self.tables.get(part.source.digest)) is None or table[part.indices].isnan().any():
                return None
            tables.append(table)
        scores = torch.cat(tables).to(device)
        return scores if self.is_balanced else _without_frequencies(scores, students_loss)


def _without_frequencies(scores: Tensor, students_loss: BalancedSoftmaxLoss | None) -> Tensor:
    if students_loss is None:
        return scores
    if scores.numel() == len(scores):  # the logit of the second of two classes
        return scores - students_loss.prior(2).log().diff()
    return scores - students_loss.prior(scores.shape[1]).log()


def _normalization(preprocessing: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the mean and the deviation, by channel, of all the `Normalize` among a model's stored transforms."""
    mean, std = torch.zeros(1), torch.ones(1)
    for entry in preprocessing["transforms"]:
        if entry.get("type") == "Normalize" and entry.keys() >= {"mean", "std"}:
            mean, std = mean + std * torch.tensor(entry["mean"]), std * torch.tensor(entry["std"])
    return mean.reshape(-1, 1, 1), std.reshape(-1, 1, 1)


def _require_same_data(teacher: DataShape, student: DataShape) -> None:
    """Raise InputError unless outputs, channels and categories agree. Images may differ in size."""
    traits = [(shape.num_classes, (shape.input_shape or ())[:1], shape.categories) for shape in (teacher, student)]
    if traits[0] != traits[1]:
        told = [f"{show(shape.input_shape or ())} with {shape.num_classes} outputs" for shape in (teacher, student)]
        raise InputError(f"the teacher was trained on other data: {told[0]}, but here it is {told[1]}")
