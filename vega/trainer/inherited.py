"""Finding the preprocessing that comes with the weights a trial starts from.

Weights only make sense for inputs that are scaled and coded as their training data was, and for the same order of
classes. So a trial that takes trained weights takes their preprocessing too, instead of fitting its own.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vega.config.attributes import read_mapping
from vega.report.models import FITTED_KEY, find_model
from vega.trainer.recipe import Candidate
from vega.trainer.settings import ModelSettings

_EXPORT_CARD = "model.json"


def inherited_preprocessing(
    candidate: Candidate, model: ModelSettings, loads_weights: bool, teacher: str | None
) -> Mapping[str, Any]:
    """Return the preprocessing that this trial must apply, or an empty mapping if it is to fit its own.

    `model.head` and `model.pretrained` say that the weights are being moved to another problem, which has classes and
    columns of its own. A student that starts from nothing takes its teacher's, since both see the same inputs.
    """
    is_same_problem = loads_weights and (model.pretrained or not model.head)
    if is_same_problem and (candidate.weights or candidate.preprocessing):
        return candidate.preprocessing
    if is_same_problem and model.pretrained_model_file:
        return _stored_with(Path(model.pretrained_model_file), model.model_desc_file)
    if teacher and Path(teacher).exists():  # during the check, an earlier step may still have to write it
        return dict(find_model(Path(teacher)).fitted_to.get("preprocessing") or {})
    return {}


def _stored_with(weights: Path, desc_file: str | None) -> Mapping[str, Any]:
    """Look in the description beside a file of weights, and then in the one that the step names."""
    beside = _EXPORT_CARD if weights.stem == "model" else f"desc_{weights.stem.removeprefix('model_')}.json"
    for path in (weights.parent / beside, *([Path(desc_file)] if desc_file else [])):
        if path.is_file() and (found := (read_mapping(path).get(FITTED_KEY) or {}).get("preprocessing")):
            return dict(found)
    return {}
