"""Reading the mean, deviation and size of images that published weights were trained on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from vega.config.node import Node
from vega.datasets.pretrained import ExpectedImages
from vega.errors import InputError
from vega.extras import is_installed
from vega.networks.hub import find_beside_weights

_Side = Annotated[int, Field(ge=1, le=16384)]
_Positive = Annotated[FiniteFloat, Field(gt=0)]
_Means = Annotated[list[FiniteFloat], Field(min_length=1)]
_Deviations = Annotated[list[_Positive], Field(min_length=1)]


class _TimmConfig(BaseModel):
    mean: _Means
    std: _Deviations
    input_size: tuple[int, _Side, _Side] | None = None

    def expected(self) -> ExpectedImages:
        return ExpectedImages(mean=self.mean, std=self.std, size=self.input_size[1:] if self.input_size else None)


class _Sides(BaseModel):
    height: _Side | None = None
    width: _Side | None = None
    shortest_edge: _Side | None = None


class _TransformersConfig(BaseModel):
    image_mean: _Means | FiniteFloat = 0.0
    image_std: _Deviations | _Positive = 1.0
    do_normalize: bool = True
    do_rescale: bool = True
    rescale_factor: _Positive = 1 / 255
    do_center_crop: bool = True
    crop_size: _Side | _Sides | None = None
    size: _Side | _Sides | None = None

    def expected(self) -> ExpectedImages:
        white = 255 * self.rescale_factor if self.do_rescale else 255  # before normalising; ours is 1
        mean, std = (
            [round(number / white, 8) for number in (value if isinstance(value, list) else [value])]
            for value in ((self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0))
        )
        size = (self.do_center_crop and self.crop_size) or self.size
        if isinstance(size, _Sides):
            rows, columns = size.height or size.shortest_edge, size.width or size.shortest_edge
        else:
            rows = columns = size
        return ExpectedImages(mean=mean, std=std, size=(rows, columns) if rows and columns else None)


def expected_images(pretrained: str | None, desc: Node | None) -> ExpectedImages | None:
    """Ask the weights in `model.pretrained`, or else those that timm loads for the description. None if none say."""
    if pretrained:
        return _published_with(pretrained)
    return expected_of_timms(desc) if desc and desc["pretrained"].as_text.lower() == "true" else None


def expected_of_timms(desc: Node) -> ExpectedImages | None:
    """Return what timm has on record for the model that a description names, if it names one of timm's."""
    if desc["type"].as_text != "timm.create_model" or not is_installed("timm"):
        return None
    if (name := desc["model_name"].as_text).startswith(("hf-hub:", "hf_hub:")):
        return _published_with(name)
    import timm

    config = timm.models.get_pretrained_cfg(name)
    return _TimmConfig.model_validate(config.to_dict()).expected() if config else None


def _published_with(source: str) -> ExpectedImages | None:
    if path := find_beside_weights(source, "config.json"):
        config = _read(path)
        config = config.get("pretrained_cfg") or config  # timm's older files have these keys at the top
        if "mean" in config:
            return _checked(_TimmConfig, config, path)
    if path := find_beside_weights(source, "preprocessor_config.json"):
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


def _checked(form: type[_TimmConfig | _TransformersConfig], config: Mapping[str, Any], path: Path) -> ExpectedImages:
    try:
        return form.model_validate(config).expected()
    except ValidationError as error:
        first = error.errors()[0]
        advice = "mend it, or write the data set's `transforms`"
        raise InputError(f"{path}: {first['loc'][0]}: {first['msg'].lower()}; {advice}") from error
