"""The keys and classes that Vega has and we lack, so that messages say so and do not take them for typos."""

import re
from enum import Enum

from vega.registry import ClassType

PLUGIN_GUIDE = "the guide docs/plugins.md"


class Treatment(Enum):
    """What the check says about a key that only Vega reads."""

    NO_EFFECT = "is a Vega setting that has no effect here"
    FOR_A_SEARCH = "has an effect only in a step of the search algorithm that it belongs to"
    UNSUPPORTED = "is a Vega setting that this version does not support"  # refused, unless it is switched off


def vega_keys(no_effect: str = "", for_a_search: str = "", unsupported: str = "") -> dict[str, Treatment]:
    """Build a class's `vega_keys`, its table of keys that only Vega reads, from space-separated names."""
    lists = {Treatment.NO_EFFECT: no_effect, Treatment.FOR_A_SEARCH: for_a_search, Treatment.UNSUPPORTED: unsupported}
    return {key: treatment for treatment, keys in lists.items() for key in keys.split()}


_MISSING = {
    ClassType.SEARCH_ALGORITHM: "AutoLaneNas",
    ClassType.DATASET: "Div2kUnpair REDS AutoLaneDataset GlueDataset SpatiotemporalDataset Nasbench",
    ClassType.LOSS: "JsdCrossEntropy",
}

# Vega's own designs for a job that we do in another way.
_EQUIVALENTS = {
    ClassType.SEARCH_ALGORITHM: {
        "AdelaideRandom": "RandomSearch with `search_space: SegmenterSpace`",
        "AdelaideMutate SegmentationNas": "EvolutionAlgorithm with `search_space: SegmenterSpace`",
        "SRRandom": "RandomSearch with `search_space: UpscalerSpace`",
        "SRMutate ESRSearch": "EvolutionAlgorithm with `search_space: UpscalerSpace`",
        "SpNasS SpNasP SMNasM": "EvolutionAlgorithm with `search_space: DetectorSpace`",
        "MFASC MFKD1": "AutoSearch with a `scheduler`, which gives weak trials fewer epochs",
        "ModNasAlgorithm": "DifferentialAlgorithm or SupernetSearch, with `vega.choose` in a network of your own",
        "DblockNas DnetNas DAGBlockNas": "EvolutionAlgorithm with `search_space: NasBench201Space`",
        "AutoPrune": "PruneEA",
    },
    ClassType.SEARCHSPACE: {
        "PruneSearchSpace": "PruneEA without a `search_space`, and the network as `model.model_desc`",
        "BackboneNasSearchSpace": "ResNetSpace, or BackboneNas with plain `hyperparameters`",
    },
    ClassType.CALLBACK: {
        "ModNasTrainerCallback": "DifferentialAlgorithm or SupernetSearch, which need no callback",
    },
    ClassType.NETWORK: {
        "AdelaideFastNAS": "Segmenter",
        "FasterRCNN": "Detector",
        "MtMSR ESRN": "Upscaler",
        "ResNetMs ResNetSlim ResNetTF": "ResNet, which runs on both back ends",
        "MobileNetV2Tiny MobileNetV3Tiny": "Backbone, with a `depth` at which to cut it",
        "GDASDartsNetwork": "DartsNetwork",
        "DNet NAGO": "NasBench201Network",
        "ModNasArchSpace": "a network of your own that marks its choices with `vega.choose`",
        "DeepFactorizationMachineModel AutoGateModel AutoGroupModel": "DeepFM",
    },
    ClassType.DATASET: {"AvazuDataset": "Table, on the published CSV file", "Pacs": "ClassificationDataset"},
    ClassType.LOSS: {
        "SoftTargetCrossEntropy": "CrossEntropyLoss, which takes soft targets too",
        "BinaryCrossEntropy": "BCEWithLogitsLoss",
    },
    ClassType.TRANSFORM: {"FiveCrop TenCrop": "CenterCrop, since each item must stay one image"},
    ClassType.DEVICE_EVALUATOR: {"DeviceEvaluator": "a registered class of your own with `evaluate(model, inputs)`"},
}
_TORCHVISION_FILE = re.compile(r"([a-z][a-z0-9_]+)-[0-9a-f]{8}\.pth")


def equivalent_of(kind: str, name: str) -> str | None:
    """Return what takes the place of one of Vega's components here, if anything does."""
    equivalents = _EQUIVALENTS.get(kind, {}).items()
    return next((ours for names, ours in equivalents if name.lower() in names.lower().split()), None)


def is_missing_class(kind: str, name: str) -> bool:
    """Tell whether Vega has a component of this kind and name that this package lacks."""
    return name.lower() in _MISSING.get(kind, "").lower().split()


def where_to_get_weights(file_name: str) -> str:
    """Say which weights a missing file stands for, since Vega's examples name files that users had to download."""
    if named := _TORCHVISION_FILE.fullmatch(file_name):
        ours = "`model_desc: {type: Backbone, name: ...}` with `pretrained: true` fetches such weights itself"
        return f"It is torchvision's {named[1]}, trained on ImageNet, from download.pytorch.org/models. {ours}"
    return (
        "It must hold the trained weights of this step's network, which Vega's examples take from Vega's model zoo. "
        "To train them instead, leave this key out, and put a FullyTrainPipeStep with that network before this step"
    )
