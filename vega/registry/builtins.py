"""Where the built-in components live. They are imported on first use."""

from vega.registry.kinds import ClassType

_REGNET_SIZES = "200mf 400mf 600mf 800mf 1_6gf 3_2gf 4_0gf 6_4gf 8_0gf 12gf 16gf 32gf".split()  # noqa: SIM905
LEVELLED_OPERATIONS = """Rotate Shear_X Shear_Y Translate_X Translate_Y Brightness Color Contrast Sharpness Posterize
    Solarize Invert Equalize AutoContrast"""
POLICY_OPERATIONS = (*LEVELLED_OPERATIONS.split(), "Cutout")  # what an augmentation policy may name

# kind -> module -> names; "Name=attribute" where the two differ
BUILT_INS: dict[str, dict[str, str]] = {
    ClassType.PIPE_STEP: {
        "vega.steps.search": "SearchPipeStep NasPipeStep=SearchPipeStep",
        "vega.steps.train": (
            "FullyTrainPipeStep TrainPipeStep=FullyTrainPipeStep HorovodTrainStep HcclTrainStep BenchmarkPipeStep"
        ),
        "vega.steps.export": "ExportPipeStep",
        "vega.steps.sweep": "SweepPipeStep",
        "vega.steps.multi_task": "MultiTaskPipeStep",
    },
    ClassType.SEARCH_ALGORITHM: {
        "vega.search.algorithms": "AutoSearch RandomSearch GridSearch EvolutionAlgorithm OptunaSearch",
        "vega.search.vega_algorithms": "AshaHpo BohbHpo BossHpo BayesSearch PBTHpo",
        "vega.search.augmentation": "PBAHpo",
        "vega.nas.backbone": "BackboneNas",
        "vega.nas.compression": "PruneEA QuantEA",
        "vega.nas.one_shot": "DifferentialAlgorithm SupernetSearch CARSAlgorithm",
    },
    ClassType.SEARCHSPACE: {
        "vega.nas.spaces": "ResNetSpace RegNetSpace InvertedResidualSpace NasBench201Space DartsSpace MarkedChoices",
    },
    ClassType.SCORE: {"vega.networks.scores": "synflow naswot grad_norm zico"},
    ClassType.SCHEDULER: {
        "vega.search.schedulers.base": "FullLength",
        "vega.search.schedulers.stopping": "EarlyStopping",
        "vega.search.schedulers.halving": "SuccessiveHalving Hyperband",
        "vega.search.schedulers.population": "Population",
    },
    ClassType.CALLBACK: {
        "vega.trainer.torch.replay": "PbtTrainerCallback PbaTrainerCallback",
        "vega.nas.inheritance": "PruneTrainerCallback=InheritWeights QuantTrainerCallback=InheritWeights",
        "vega.nas.drop_path": "DartsFullTrainerCallback",
    },
    ClassType.TRAINER: {
        "vega.trainer.torch.trainer": "Trainer",
        "vega.trainer.script": "ScriptRunner",
        "vega.trainer.torch.multi_task": "_Tasks=MultiTaskTrainer",
        "vega.nas.darts_trainer": "_Darts=DartsTrainer",
        "vega.nas.supernet_trainer": "_Supernet=SupernetTrainer",
    },
    ClassType.HOST_EVALUATOR: {"vega.trainer.torch.evaluator": "HostEvaluator"},
    ClassType.METRIC: {
        "vega.trainer.torch.metrics": (
            "accuracy=Accuracy auc=Auc f1=F1 log_loss=LogLoss mae=MeanAbsoluteError mse=MeanSquaredError "
            "r2score=R2Score top_k=TopK SklearnMetrics"
        ),
    },
    ClassType.OPTIMIZER: {
        "torch.optim": "Momentum=SGD RMSProp=RMSprop",
        "vega.trainer.torch.muon": "MuonAdamW",
        "vega.trainer.torch.timm_parts": "TimmOptimizer=timm_optimizer",
    },
    ClassType.LR_SCHEDULER: {
        "vega.trainer.torch.schedule": "WarmupScheduler",
        "vega.trainer.torch.timm_parts": "TimmScheduler",
    },
    ClassType.LOSS: {
        "vega.trainer.torch.losses": "CrossEntropyLabelSmooth LabelSmoothingCrossEntropy MixAuxiliaryLoss"
    },
    ClassType.NETWORK: {
        "vega.networks.resnet": (
            "ResNet ResNetGeneral LinearClassificationHead resnet18 resnet34 resnet50 resnet101 resnet152"
        ),
        "vega.networks.regnet": " ".join(
            ["RegNet", *(f"regnet_{kind}_{size}" for kind in "xy" for size in _REGNET_SIZES)]
        ),
        "vega.networks.vgg": "VGG vgg11 vgg13 vgg16 vgg19 vgg11_bn vgg13_bn vgg16_bn vgg19_bn",
        "vega.networks.mobilenet": "MobileNetV2",
        "vega.networks.mobilenet_v3": "MobileNetV3Small MobileNetV3Large",
        "vega.networks.tabular": "MLP WideDeep",
        "vega.networks.simple_cnn": "SimpleCnn",
        "vega.networks.convnet": "ConvNet",
        "vega.networks.inverted": "InvertedResidualNet",
        "vega.networks.cells.nas_bench": "NasBench201Network",
        "vega.networks.cells.darts": "DartsNetwork CARSDartsNetwork=DartsNetwork",
    },
    ClassType.DATASET: {
        "vega.datasets.digits": "Digits",
        "vega.datasets.mnist": "Mnist FashionMnist",
        "vega.datasets.cifar": "Cifar10 Cifar100",
        "vega.datasets.images.folders": "ClassificationDataset Imagenet",
        "vega.datasets.mindrecord": "MindRecord",
        "vega.datasets.tables.table": "Table",
        "vega.datasets.tables.criteo": "Criteo",
    },
    ClassType.TRANSFORM: {
        "vega.datasets.transforms": "ToTensor Normalize Resize CenterCrop ResizedCenterCrop Grayscale",
        "vega.datasets.colour": "ColorJitter",
        "vega.datasets.operations": LEVELLED_OPERATIONS,
        "vega.datasets.augmentations": (
            "RandomCrop RandomResizedCrop RandomHorizontalFlip RandomVerticalFlip RandomAffine RandomRotation Cutout"
        ),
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
