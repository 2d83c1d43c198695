"""Predicting masks, boxes or enlarged images for image files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, PngImagePlugin

from vega.datasets.images.decoding import opened_image, raw_pixels
from vega.datasets.new_data import Input, files_of, require_existing, stored_transforms
from vega.datasets.preprocessor import from_stored
from vega.errors import InputError, RunFailed
from vega.inference.image_answers import ImageAnswer, PictureAnswer, image_answer
from vega.inference.prediction_files import COLUMNS
from vega.inference.stored_model import StoredModel
from vega.models.base import Array, Predict
from vega.problems.base import Target
from vega.problems.choice import stored_problem
from vega.storage.files import atomic_write, require_replaceable

_SOFTWARE = "Software", "vega-nas"  # in a PNG file's text, by which an earlier prediction is told from a user's image


@dataclass(frozen=True)
class ImagePredictor:
    """Answers a dense problem for raw images."""

    stored: StoredModel
    answer: ImageAnswer
    run: Callable[[Array], Array]  # gives for one raw image what an end-to-end file gives

    @classmethod
    def of(cls, stored: StoredModel, predict: Predict, is_end_to_end: bool) -> "ImagePredictor":
        """Return the predictor around an end-to-end file, or around a model that takes prepared images."""
        fitted_to = stored.model.fitted_to
        preprocessing = fitted_to.get("preprocessing") or {}
        answer = image_answer(stored_problem(fitted_to, stored.place), from_stored(preprocessing, stored.place))
        if is_end_to_end:
            return cls(stored, answer, lambda image: predict(image[None]))
        transform = stored_transforms(preprocessing, stored.place)

        def outputs(image: Array) -> Array:
            found = predict(transform(torch.tensor(image).permute(2, 0, 1)[None]).numpy())
            if not np.isfinite(found).all():
                raise RunFailed("the model gives outputs that are not finite numbers")
            return found

        return cls(stored, answer, lambda image: answer.computed(outputs, image))

    @property
    def writes_images(self) -> bool:
        """Whether its answers are images, which `write` saves. Else they are `rows`."""
        return isinstance(self.answer, PictureAnswer)

    def rows(
        self, sources: Sequence[Input], every_class: bool = False, keep: str | Sequence[str] = ()
    ) -> Iterator[Sequence[object]]:
        """Yield a header and then a row for each object, the likeliest of each image first."""
        if self.writes_images:
            raise InputError("this model answers with an image for each input, so name a folder for them as the output")
        refuse_columns(every_class, keep)
        files, classes = self._files(sources), Target.of(self.stored.model.fitted_to).classes
        yield [*COLUMNS, "left", "top", "right", "bottom"]
        for name, path in files:
            found = self.run(raw_pixels(path, self.answer.preprocessor.sizing))
            for _, number, probability, *corners in sorted(found.tolist(), key=lambda row: -row[2]):
                yield [name, classes[int(number)], round(probability, 6), *(round(side, 2) for side in corners)]

    def write(self, sources: Sequence[Input], folder: Path) -> list[tuple[str, Path]]:
        """Save each image's answer as `<stem>.png` in a folder, and return each input's name with its answer's file."""
        answer = self.answer
        assert isinstance(answer, PictureAnswer)
        files, folder = self._files(sources), folder.expanduser()
        targets = [folder / f"{path.stem}.png" for _, path in files]
        _require_free(folder, [path for _, path in files], targets)
        text = PngImagePlugin.PngInfo()
        text.add_text(*_SOFTWARE)
        for (_, path), target in zip(files, targets, strict=True):
            picture = answer.picture(answer.in_tiles(self.run, raw_pixels(path, answer.preprocessor.sizing)))
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with atomic_write(target) as file:
                    picture.save(file, "PNG", pnginfo=text)
            except OSError as error:
                raise InputError(f"cannot write {target}: {error.strerror or error}") from error
        return [(name, target) for (name, _), target in zip(files, targets, strict=True)]

    def _files(self, sources: Sequence[Input]) -> list[tuple[str, Path]]:
        require_existing(sources)
        return [file for source in sources for file in files_of(source, self.answer.preprocessor)]


def refuse_columns(every_class: bool, keep: str | Sequence[str]) -> None:
    """Raise InputError for the options that need one row for each input."""
    if every_class or keep:
        raise InputError(f"{'--keep' if keep else '--every-class'} needs a model that gives one row for each input")


def _require_free(folder: Path, inputs: Sequence[Path], targets: Sequence[Path]) -> None:
    """Raise InputError if an answer would replace another answer of this run, an input, or any image of the user's."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and this model needs a folder for the images that it writes")
    firsts: dict[str, Path] = {}
    for path, target in zip(inputs, targets, strict=True):
        if (first := firsts.setdefault(target.name.casefold(), path)) != path:
            raise InputError(f"the answers for {first} and {path} would both be {target}; predict them separately")
        if target.exists() and target.samefile(path):
            raise InputError(f"{target} is read by this command; write the predictions to another folder")
        if folder.is_dir():
            require_replaceable(target, "an earlier prediction", _is_prediction)


def _is_prediction(path: Path) -> bool:
    image: Image.Image
    with opened_image(path) as image:
        return bool(image.info.get(_SOFTWARE[0]) == _SOFTWARE[1])
