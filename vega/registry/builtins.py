"""Where the built-in components live. They are imported on first use."""

from vega.registry.kinds import ClassType

_REGNET_SIZES = "200mf 400mf 600mf 800mf 1_6gf 3_2gf 4_0gf 6_4gf 8_0gf 12gf 16gf 32gf".split()  # noqa: SIM905
_REGNETS = [f"regnet_{kind}_{size}" for kind in "xy" for size in _REGNET_SIZES]
LEVELLED_OPERATIONS = """Rotate Shear_X Shear_Y Translate_X Translate_Y Brightness Color Contrast Sharpness Posterize
    Solarize Invert Equalize AutoContrast"""
POLICY_OPERATIONS = (*LEVELLED_OPERATIONS.split(), "Cutout")  # what an augmentation policy may name

# kind -> module -> names; "Name=attribute" where the two differ
BUILT_INS: dict[str, dict[str, str]] = {
    ClassType.PIPE_STEP: {
        "vega.steps.search": "SearchPipeStep NasPipeStep=SearchPipeStep",
        "vega.steps.train": """FullyTrainPipeStep TrainPipeStep=FullyTrainPipeStep HorovodTrainStep HcclTrainStep
            BenchmarkPipeStep""",
        "vega.steps.ensemble": "EnsemblePipeStep",
        "vega.steps.quantize": "QuantizePipeStep",
        "vega.steps.export": "ExportPipeStep",
        "vega.steps.sweep": "SweepPipeStep",
        "vega.steps.multi_task": "MultiTaskPipeStep",
    },
    ClassType.SEARCH_ALGORITHM: {
        "vega.search.algorithms": "AutoSearch RandomSearch GridSearch EvolutionAlgorithm OptunaSearch",
        "vega.search.vega_algorithms": "AshaHpo BohbHpo BossHpo BayesSearch PBTHpo PBAHpo",
        "vega.search.portfolio": "PortfolioSearch",
        "vega.nas.spaces": "BackboneNas",
        "vega.compression.algorithms": "PruneEA QuantEA _ModulePruning=ModulePruning",
        "vega.nas.one_shot": "DifferentialAlgorithm SupernetSearch CARSAlgorithm",
        "vega.nas.subnetworks.algorithm": "SubnetworkSearch",
    },
    ClassType.SEARCHSPACE: {
        "vega.nas.spaces": "ResNetSpace RegNetSpace InvertedResidualSpace NasBench201Space DartsSpace MarkedChoices",
        "vega.nas.dense_spaces": "SegmenterSpace DetectorSpace UpscalerSpace",
    },
    ClassType.SCORE: {"vega.networks.scores": "synflow naswot grad_norm zico"},
    ClassType.SCHEDULER: {
        "vega.search.scheduler": "FullLength EarlyStopping CurveRacing SuccessiveHalving Hyperband",
        "vega.search.population": "Population",
    },
    ClassType.CALLBACK: {
        "vega.trainer.replay": "PbtTrainerCallback PbaTrainerCallback",
        "vega.compression.inheritance": "PruneTrainerCallback=InheritWeights QuantTrainerCallback=InheritWeights",
        "vega.nas.darts": "DartsFullTrainerCallback",
    },
    ClassType.TRAINER: {
        "vega.trainer.engines.torch.trainer": "Trainer",
        "vega.trainer.script": "ScriptRunner",
        "vega.trainer.multi_task": "_Tasks=MultiTaskTrainer",
        "vega.nas.darts": "_Darts=DartsTrainer",
        "vega.nas.supernet_trainer": "_Supernet=SupernetTrainer",
        "vega.compression.pruning_trial": "_Pruning=PruningTrainer",
        "vega.nas.subnetworks.trial": "_Subnetworks=SubnetworkTrainer",
    },
    ClassType.LAUNCHER: {
        "vega.execution.ranks.group": "_torch=Launcher _mindspore=Msrun",
        "vega.horovod.launcher": "_horovod=HorovodLauncher",
        "vega.ascend.launch": "_hccl=HcclLauncher",
    },
    ClassType.HOST_EVALUATOR: {"vega.trainer.evaluator": "HostEvaluator"},
    ClassType.METRIC: {
        "vega.trainer.builtin_metrics": """accuracy=Accuracy auc=Auc f1=F1 log_loss=LogLoss mae=MeanAbsoluteError
            mean_ap=MeanAveragePrecision mse=MeanSquaredError rmse=RootMeanSquaredError r2score=R2Score top_k=TopK
            SklearnMetrics balanced_accuracy=BalancedAccuracy balanced_log_loss=BalancedLogLoss""",
        "vega.trainer.dense.segmentation": "miou=MeanIoU IoUMetric=MeanIoU",
        "vega.trainer.dense.detection": "map=CocoMap coco=CocoMap map50=CocoMap50",
        "vega.trainer.dense.super_resolution": "psnr=Psnr ssim=Ssim",
    },
    ClassType.OPTIMIZER: {
        "torch.optim": "Momentum=SGD RMSProp=RMSprop",
        "vega.networks.muon": "MuonAdamW",
        "vega.trainer.optimizers": "TimmOptimizer=timm_optimizer",
    },
    ClassType.LR_SCHEDULER: {
        "vega.trainer.schedule": "WarmupScheduler",
        "vega.trainer.optimizers": "TimmScheduler",
    },
    ClassType.LOSS: {
        "vega.trainer.parts": "CrossEntropyLabelSmooth LabelSmoothingCrossEntropy MixAuxiliaryLoss",
        "vega.trainer.class_balance": "BalancedSoftmaxLoss",
        "vega.trainer.dense.segmentation": "DiceCrossEntropyLoss",
        "vega.trainer.dense.detection": "DetectionLoss",
    },
    ClassType.NETWORK: {
        "vega.networks.families.resnet": """ResNet ResNetGeneral LinearClassificationHead
            resnet18 resnet34 resnet50 resnet101 resnet152""",
        "vega.networks.families.regnet": " ".join(["RegNet", *_REGNETS]),
        "vega.networks.families.transformer": "VisionTransformer",
        "vega.networks.families.backbone": "Backbone",
        "vega.networks.families.encoder_decoder": "Segmenter Detector",
        "vega.networks.families.upscaler": "Upscaler",
        "vega.networks.families.convnet": """ConvNet SimpleCnn VGG
            vgg11 vgg13 vgg16 vgg19 vgg11_bn vgg13_bn vgg16_bn vgg19_bn""",
        "vega.networks.families.mobilenet": "MobileNetV2 MobileNetV3Small MobileNetV3Large InvertedResidualNet",
        "vega.networks.families.tabular": "MLP WideDeep DeepFM CrossNetwork",
        "vega.networks.families.cells": "NasBench201Network DartsNetwork CARSDartsNetwork=DartsNetwork",
    },
    ClassType.MODEL: {
        "vega.models.tabular.lightgbm": "LightGBM",
        "vega.models.tabular.catboost": "CatBoost",
        "vega.models.tabular.linear": "LinearModel",
        "vega.models.tabular.mlp": "RealMLP TabM",
        "vega.models.tabular.minilm": "MiniLM",
        "vega.models.ensemble": "Ensemble",
    },
    ClassType.DATASET: {
        "vega.datasets.published": "Digits Mnist FashionMnist Cifar10 Cifar100",
        "vega.datasets.images.folders": "ClassificationDataset Imagenet",
        "vega.datasets.images.table": "ImageTable",
        "vega.datasets.dense.segmentation": "SegmentationDataset Cityscapes=SegmentationDataset",
        "vega.datasets.dense.detection": "DetectionDataset CocoDataset=DetectionDataset",
        "vega.datasets.dense.super_resolution": """SuperResolutionDataset DIV2K=SuperResolutionDataset
            Set5=SuperResolutionDataset Set14=SuperResolutionDataset BSDS100=SuperResolutionDataset""",
        "vega.datasets.mindrecord": "MindRecord",
        "vega.datasets.tables.table": "Table",
        "vega.datasets.tables.criteo": "Criteo",
    },
    ClassType.PREPROCESSOR: {
        "vega.datasets.images.decoding": "images=ImagePreprocessor",
        "vega.datasets.dense.whole_images": "whole_images=WholeImages",
        "vega.datasets.tables.encoding": "table=TablePreprocessor",
        "vega.datasets.tables.click_files": "criteo=CriteoPreprocessor",
    },
    ClassType.PROBLEM: {
        "vega.problems.builtin": "Classification Regression MultiLabel",
        "vega.problems.dense": "Segmentation Detection SuperResolution",
    },
    ClassType.TRANSFORM: {
        "vega.datasets.transforms": """ToTensor ConvertImageDtype Normalize Resize CenterCrop ResizedCenterCrop
            Grayscale""",
        "vega.datasets.compositions": "RandomApply RandomChoice RandomOrder",
        "vega.datasets.operations": LEVELLED_OPERATIONS,
        "vega.datasets.augmentations": """RandomCrop RandomResizedCrop RandomHorizontalFlip RandomVerticalFlip
            RandomTranspose RandomAffine RandomRotation RandomWarp Cutout ColorJitter""",
    },
}

# kind -> (module, base class): every public subclass in the module counts as registered
NAMESPACES: dict[str, tuple[str, str]] = {
    ClassType.OPTIMIZER: ("torch.optim", "Optimizer"),
    ClassType.LR_SCHEDULER: ("torch.optim.lr_scheduler", "LRScheduler"),
    ClassType.LOSS: ("torch.nn.modules.loss", "_Loss"),
}

# Names that are looked up last, in a package that we do not depend on.
BORROWED: dict[str, tuple[str, str]] = {
    ClassType.TRANSFORM: (
        "torchvision.transforms",
        """AugMix AutoAugment ElasticTransform GaussianBlur Pad PILToTensor RandAugment RandomAdjustSharpness
        RandomAutocontrast RandomEqualize RandomErasing RandomGrayscale RandomInvert RandomPerspective RandomPosterize
        RandomSolarize ToPILImage TrivialAugmentWide""",
    ),
}
