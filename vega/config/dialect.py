"""What Vega has and we lack, so that it is named as such and never taken for a typo."""

from enum import Enum

from vega.registry import ClassType


class Treatment(Enum):
    NO_EFFECT = "is a Vega setting that has no effect here"
    UNSUPPORTED = "is a Vega setting that this version does not support"  # refused, unless it is switched off


def vega_keys(no_effect: str = "", unsupported: str = "") -> dict[str, Treatment]:
    """Build the `vega_keys` table of a settings class from two lists of words."""
    return dict.fromkeys(no_effect.split(), Treatment.NO_EFFECT) | dict.fromkeys(
        unsupported.split(), Treatment.UNSUPPORTED
    )


_MISSING = {
    ClassType.SEARCH_ALGORITHM: """
        PBAHpo MFASC MFKD1 ModNasAlgorithm DblockNas DnetNas DAGBlockNas AutoPrune
        ESRSearch SRRandom SRMutate AdelaideRandom AdelaideMutate SegmentationNas AutoLaneNas SpNasS SpNasP SMNasM""",
    ClassType.DATASET: """
        AvazuDataset DIV2K Div2kUnpair Set5 Set14 BSDS100 REDS Cityscapes CocoDataset
        DetectionDataset AutoLaneDataset GlueDataset SpatiotemporalDataset Nasbench Pacs""",
    ClassType.NETWORK: """
        MobileNetV3Small MobileNetV3Large MobileNetV2Tiny MobileNetV3Tiny VisionTransformer
        GDASDartsNetwork DNet NAGO DeepFactorizationMachineModel AutoGateModel AutoGroupModel""",
    ClassType.TRANSFORM: """
        Rotate Shear_X Shear_Y Translate_X Translate_Y Brightness Color Contrast
        Sharpness Posterize Solarize Invert Equalize AutoContrast""",
    ClassType.TRAINER: "ScriptRunner",
    ClassType.CALLBACK: "PbaTrainerCallback TimmTrainerCallback",
    ClassType.DEVICE_EVALUATOR: "DeviceEvaluator",
}


def is_missing_class(kind: str, name: str) -> bool:
    return name.lower() in _MISSING.get(kind, "").lower().split()
