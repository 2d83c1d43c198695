"""Finding pretrained weights, on this machine or on the Hugging Face hub, and how their images were scaled."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from vega.config.node import Node
from vega.datasets.pretrained import ExpectedImages
from vega.errors import InputError
from vega.lazy import is_installed
from vega.registry.scope import running_scope
from vega.storage.layout import TaskFolder

_NAME = re.compile(r"(?:hf:(?://)?|hf[-_]hub:)?(?P<model>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?")
_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".safetensors")
_FILES = ("model.safetensors", "pytorch_model.bin")
_Side = Annotated[int, Field(ge=1, le=16384)]
_Positive = Annotated[FiniteFloat, Field(gt=0)]
_Means = Annotated[list[FiniteFloat], Field(min_length=1)]
_Deviations = Annotated[list[_Positive], Field(min_length=1)]


def find_weights(source: str) -> Path:
    """Return the weights file for a path, or for a Hugging Face `owner/name[@revision]`, downloaded if need be."""
    scope = running_scope()
    task_has_begun = bool(scope and scope.task_dir and TaskFolder(scope.task_dir).database.exists())
    return _on_this_machine(source) or _download(*_name_and_revision(source), task_has_begun)


def _find_beside_weights(source: str, name: str) -> Path | None:
    """Return a file that was published with these weights, of the same revision, or None if there is none."""
    if local := _on_this_machine(source):
        # A file of another name is no part of a downloaded model, and what lies beside it may describe anything.
        return local.with_name(name) if local.name in _FILES and local.with_name(name).is_file() else None
    commit = find_weights(source).parent.name  # the hub's cache has a folder for each commit
    return _download_beside(_name_and_revision(source)[0], commit, name)


def _on_this_machine(source: str) -> Path | None:
    path = Path(source)
    return next((file for file in (path, *(path / file for file in _FILES)) if file.is_file()), None)


def _name_and_revision(source: str) -> tuple[str, str | None]:
    if (name := _NAME.fullmatch(source)) is None or Path(source).suffix.lower() in _SUFFIXES:
        raise InputError(f"there is no file {Path(source).absolute()}, and a Hugging Face name looks like owner/name")
    return name["model"], name["revision"]


@cache
def _download(model: str, revision: str | None, task_has_begun: bool) -> Path:
    """Download a model's weights. The hub is asked only when a task begins, and the cache serves if it is offline.

    The task's workers and resumes take what is in the cache, so that all of them load the same weights.
    """
    from huggingface_hub import errors, hf_hub_download

    for file in _FILES if task_has_begun else ():
        with suppress(errors.LocalEntryNotFoundError):
            return Path(hf_hub_download(model, file, revision=revision, local_files_only=True))
    failure: Exception | None = None
    for file in _FILES:
        try:
            return Path(hf_hub_download(model, file, revision=revision))
        except Exception as error:
            if failure is None and not _is_absent(error):
                failure = error
    if failure:
        raise InputError(f"'{model}' is no file, and cannot be had from Hugging Face: {_cause(failure)}") from failure
    raise InputError(f"the Hugging Face model '{model}' has neither {' nor '.join(_FILES)}")


@cache
def _download_beside(model: str, commit: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if (cached := try_to_load_from_cache(model, name, revision=commit)) is not None:
        return Path(cached) if isinstance(cached, str) else None  # the cache also remembers what a commit lacks
    try:
        return Path(hf_hub_download(model, name, revision=commit))
    except Exception as error:
        if _is_absent(error):
            return None
        problem = f"the {name} of '{model}' says how its images were scaled, but cannot be had from Hugging Face"
        advice = "run once with a connection, or write the data set's `transforms`"
        raise InputError(f"{problem}; {advice}. {_cause(error)}") from error


def _is_absent(error: Exception) -> bool:
    """Tell whether the hub itself has answered that there is no such file."""
    from huggingface_hub import errors

    return isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


class _TimmConfig(BaseModel):
    """The keys of a timm `pretrained_cfg` that describe its images."""

    mean: _Means
    std: _Deviations
    input_size: tuple[int, _Side, _Side] | None = None

    def expected(self) -> ExpectedImages:
        return ExpectedImages(mean=self.mean, std=self.std, size=self.input_size[1:] if self.input_size else None)


class _Sides(BaseModel):
    """An image size as Transformers writes it."""

    height: _Side | None = None
    width: _Side | None = None
    shortest_edge: _Side | None = None


class _TransformersConfig(BaseModel):
    """The keys of a Transformers `preprocessor_config.json` that describe its images."""

    image_mean: _Means | FiniteFloat = 0.0
    image_std: _Deviations | _Positive = 1.0
    do_normalize: bool = True
    do_rescale: bool = True
    rescale_factor: _Positive = 1 / 255
    do_center_crop: bool = True
    crop_size: _Side | _Sides | None = None
    size: _Side | _Sides | None = None

    def expected(self) -> ExpectedImages:
        white = 255 * self.rescale_factor if self.do_rescale else 255  # before normalizing; ours is 1
        mean, std = (
            [round(number / white, 8) for number in (value if isinstance(value, list) else [value])]
            for value in ((self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0))
        )
        size = self.crop_size if self.do_center_crop and self.crop_size else self.size
        sides = size if isinstance(size, _Sides) else _Sides(shortest_edge=size)
        rows, columns = sides.height or sides.shortest_edge, sides.width or sides.shortest_edge
        return ExpectedImages(mean=mean, std=std, size=(rows, columns) if rows and columns else None)


def expected_images(pretrained: str | None, desc: Node | None) -> ExpectedImages | None:
    """Return the normalization and image size for the weights in `model.pretrained`, or else for those timm loads."""
    if pretrained:
        return _published_with(pretrained)
    return expected_of_timms(desc) if desc and desc["pretrained"].as_text.lower() == "true" else None


def expected_of_timms(desc: Node) -> ExpectedImages | None:
    """Return the normalization and image size of the timm model that a description names, or None for any other."""
    if desc["type"].as_text != "timm.create_model" or not is_installed("timm"):
        return None
    if (name := desc["model_name"].as_text).startswith(("hf-hub:", "hf_hub:")):
        return _published_with(name)
    import timm

    config = timm.models.get_pretrained_cfg(name)
    return _TimmConfig.model_validate(config.to_dict()).expected() if config else None


def _published_with(source: str) -> ExpectedImages | None:
    if path := _find_beside_weights(source, "config.json"):
        config = _read(path)
        config = config.get("pretrained_cfg") or config  # timm's older files have these keys at the top
        if "mean" in config:
            return _checked(_TimmConfig, config, path)
    if path := _find_beside_weights(source, "preprocessor_config.json"):
        config = {key: value for key, value in _read(path).items() if value is not None}
        if config.keys() & {"image_mean", "size", "crop_size"}:  # such a file may also be for sound
            return _checked(_TransformersConfig, config, path)
    return None


def _read(path: Path) -> Mapping[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}") from error
    if not (isinstance(config, dict) and isinstance(config.get("pretrained_cfg") or {}, dict)):
        raise InputError(f"{path} does not hold a model's settings by their names")
    return config


def _checked(form: type[_TimmConfig | _TransformersConfig], config: object, path: Path) -> ExpectedImages:
    try:
        return form.model_validate(config).expected()
    except ValidationError as error:
        first = error.errors()[0]
        advice = "mend it, or write the data set's `transforms`"
        raise InputError(f"{path}: {first['loc'][0]}: {first['msg'].lower()}; {advice}") from error
