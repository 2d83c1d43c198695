"""Merging one trial's hyperparameters into its step's sections."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vega.config.node import Node, Origin, typed
from vega.report.records import SCHEDULE_KEY
from vega.storage.remote.downloads import with_local_paths
from vega.trainer.job import Role

ROUTED_PREFIXES = ("network", "trainer", "dataset")
MODEL_KEYS = ("model.pretrained", "model.pretrained_model_file", "model.head", "model.freeze")
_NOT_INHERITED = ("trainer.epochs", "trainer.checkpoint_path", "trainer.max_train_steps")
DATASET_PARTS = ("type", "common", "train", "val", "test")


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """The hyperparameters, description and weights of a trial, or of a sample of the space that the check tries."""

    hps: Mapping[str, Node] = field(default_factory=dict)
    desc: Node | None = field(default_factory=Node)  # empty: the step's own; None: not known before the run
    weights: Path | None = None
    trained_on: Mapping[str, Any] | None = None  # in a check: the data shape that its weights will have
    preprocessing: Mapping[str, Any] = field(default_factory=dict)  # what its weights were trained with
    lineage: Mapping[str, Any] = field(default_factory=dict)  # their origin and temperature, and what they have seen

    @classmethod
    def of(
        cls,
        source: str,
        hps: Mapping[str, object],
        desc: Mapping[str, object],
        weights: Path | None = None,
        preprocessing: Mapping[str, Any] | None = None,
        lineage: Mapping[str, Any] | None = None,
    ) -> "Candidate":
        """Wrap plain hyperparameters and a description. Messages about them name `source` as their place."""
        nodes = {key: Node.of(value, Origin(source, path=key)) for key, value in hps.items()}
        described = Node.of(desc or None, Origin(source, path="desc"))
        return cls(hps=nodes, desc=described, weights=weights, preprocessing=preprocessing or {}, lineage=lineage or {})


@dataclass(frozen=True, kw_only=True)
class TrialConfig:
    """The sections of one trial: its step's, with the candidate's hyperparameters in place."""

    role: Role
    candidate: Candidate
    section: Node
    desc: Node | None  # of the network; None if it is not known before the run


def resolve(section: Node, candidate: Candidate, role: Role) -> TrialConfig:
    """Return a trial's configuration: the step's section, overridden by the candidate's hyperparameters."""
    trainer, dataset = typed(section["trainer"]), typed(_whole("dataset", candidate.hps) or section["dataset"])
    for key, value in candidate.hps.items():
        prefix, _, rest = key.partition(".")
        if key in MODEL_KEYS:
            section = section.with_path(key, with_local_paths(value, prefix, rest))
        elif prefix == "trainer" and rest and not (role.inherits and key in _NOT_INHERITED):
            trainer = trainer.with_path(rest, value)
        elif prefix == "dataset" and rest:
            dataset = _into_dataset(dataset, rest, value)
    desc = candidate.desc
    if desc is not None and not desc.given:
        desc = compose_desc(section, candidate.hps)
    resolved = section.with_entries({"trainer": trainer, "dataset": dataset})
    return TrialConfig(role=role, candidate=candidate, section=resolved, desc=desc)


def inheritable(hps: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hyperparameters that a later search inherits. The network's are in its description already."""
    return {key: value for key, value in hps.items() if not key.startswith((*_NOT_INHERITED, SCHEDULE_KEY, "network."))}


def compose_desc(section: Node, hps: Mapping[str, Node]) -> Node:
    """Return the step's network description with the `network.` hyperparameters in place."""
    desc = typed(_whole("network", hps) or section["model"]["model_desc"])
    for key, value in hps.items():
        if key.startswith("network."):
            desc = desc.with_path(key.removeprefix("network."), value)
    return desc


def _whole(key: str, hps: Mapping[str, Node]) -> Node | None:
    """Return a hyperparameter such as `dataset` if it is a mapping with a `type`, which replaces that section."""
    return hps[key] if key in hps and "type" in hps[key] else None


def _into_dataset(dataset: Node, key: str, value: Node) -> Node:
    if key.partition(".")[0] in DATASET_PARTS:
        return dataset.with_path(key, value)
    name = key.partition(".")[0]
    if name != key and name not in dataset["train"]:  # an index into a list that the training split inherits
        inherited = dataset["common"][name] if name in dataset["common"] else dataset[name]
        dataset = dataset.with_path(f"train.{name}", inherited)
    return dataset.with_path(f"train.{key}", value)
