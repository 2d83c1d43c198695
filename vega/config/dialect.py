"""The keys and classes that Vega has and we lack, so that messages say so and do not take them for typos."""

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
    ClassType.SEARCH_ALGORITHM: """
        MFASC MFKD1 ModNasAlgorithm DblockNas DnetNas DAGBlockNas AutoPrune AutoLaneNas""",
    ClassType.DATASET: """
        AvazuDataset Div2kUnpair REDS AutoLaneDataset GlueDataset SpatiotemporalDataset Nasbench Pacs""",
    ClassType.NETWORK: """
        MobileNetV2Tiny MobileNetV3Tiny VisionTransformer
        GDASDartsNetwork DNet NAGO DeepFactorizationMachineModel AutoGateModel AutoGroupModel""",
    ClassType.LOSS: "SoftTargetCrossEntropy JsdCrossEntropy BinaryCrossEntropy",
    ClassType.TRANSFORM: "ConvertImageDtype FiveCrop TenCrop RandomApply RandomChoice RandomOrder",
    ClassType.DEVICE_EVALUATOR: "DeviceEvaluator",
}

# Vega's own designs for a job that we do in another way.
_EQUIVALENTS = {
    ClassType.SEARCH_ALGORITHM: {
        "AdelaideRandom": "RandomSearch with `search_space: SegmenterSpace`",
        "AdelaideMutate SegmentationNas": "EvolutionAlgorithm with `search_space: SegmenterSpace`",
        "SRRandom": "RandomSearch with `search_space: UpscalerSpace`",
        "SRMutate ESRSearch": "EvolutionAlgorithm with `search_space: UpscalerSpace`",
        "SpNasS SpNasP SMNasM": "EvolutionAlgorithm with `search_space: DetectorSpace`",
    },
    ClassType.NETWORK: {"AdelaideFastNAS": "Segmenter", "FasterRCNN": "Detector", "MtMSR ESRN": "Upscaler"},
}


def equivalent_of(kind: str, name: str) -> str | None:
    """Return what takes the place of one of Vega's components here, if anything does."""
    equivalents = _EQUIVALENTS.get(kind, {}).items()
    return next((ours for names, ours in equivalents if name.lower() in names.lower().split()), None)


def is_missing_class(kind: str, name: str) -> bool:
    """Tell whether Vega has a component of this kind and name that this package lacks."""
    return name.lower() in _MISSING.get(kind, "").lower().split()
