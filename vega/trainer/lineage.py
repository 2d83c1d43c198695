"""What a model's weights bring from earlier trainings: their origin, their scaling and the held-out items they saw.

These are keys of a model's `fitted_to`, and a job that starts from the weights gets them as its `lineage`.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vega.report.models import Model

if TYPE_CHECKING:  # it imports torch, which a driver of function trainers does without
    from vega.datasets.splits import Data

ORIGIN = "origin"  # the public weights that the first training began from
SEEN = "seen"  # for each held-out split that the weights were trained on, the digest of its source
TEMPERATURE = "temperature"  # by which the last layer's weights have been divided
BALANCED = "balanced"  # whether the scores are those for equally frequent classes
LINEAGE_KEYS = (ORIGIN, SEEN, TEMPERATURE, BALANCED)


def lineage_in(fitted_to: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a model's `fitted_to` that passes on with its weights."""
    return {key: fitted_to[key] for key in LINEAGE_KEYS if key in fitted_to}


def lineage_of(models: Iterable[Model], weights: Path | None) -> dict[str, Any]:
    """Return the lineage of the model that has these weights. It is empty if none has."""
    return next((lineage_in(model.fitted_to) for model in models if weights and model.weights == weights), {})


def has_seen(fitted_to: Mapping[str, Any], data: "Data", split: str) -> bool:
    """Tell whether a model's weights were trained on this data's split "val" or "test"."""
    digest = (fitted_to.get(SEEN) or {}).get(split)
    return digest is not None and digest == _source_digest(data, split)


def seen_splits(fitted_to: Mapping[str, Any], data: "Data") -> set[str]:
    """Return the held-out splits of this data that a model was trained on, so that scores on them would mislead."""
    return {split for split in ("val", "test") if has_seen(fitted_to, data, split)}


def after_training(lineage: Mapping[str, Any], data: "Data", joined: Collection[str]) -> dict[str, Any]:
    """Return the lineage of weights that have trained further, also on the `joined` splits."""
    seen = {**lineage.get(SEEN, {}), **{split: _source_digest(data, split) for split in joined}}
    return {key: value for key, value in ((ORIGIN, lineage.get(ORIGIN)), (SEEN, seen)) if value}


def _source_digest(data: "Data", split: str) -> str:
    """Identify a split by its whole source, since another portion of that would overlap with what was trained on."""
    # `data.val` refuses items that cannot be scored, although they can join a training.
    return (data.refit if split == "val" else data.test).parts[-1].source.digest
