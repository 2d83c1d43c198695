"""Where the built-in components live. They are imported on first use."""

from vega.registry.kinds import ClassType

# kind -> module -> names; "Name=attribute" where the two differ
BUILT_INS: dict[str, dict[str, str]] = {
    ClassType.PIPE_STEP: {
        "vega.steps.search": "SearchPipeStep NasPipeStep=SearchPipeStep",
        "vega.steps.train": "FullyTrainPipeStep TrainPipeStep=FullyTrainPipeStep BenchmarkPipeStep",
    },
    ClassType.SEARCH_ALGORITHM: {
        "vega.search.algorithms": "AutoSearch RandomSearch GridSearch EvolutionAlgorithm OptunaSearch",
        "vega.search.vega_algorithms": "AshaHpo BohbHpo BossHpo BayesSearch PBTHpo",
    },
    ClassType.SCHEDULER: {
        "vega.search.schedulers.base": "FullLength",
        "vega.search.schedulers.stopping": "EarlyStopping",
        "vega.search.schedulers.halving": "SuccessiveHalving Hyperband",
        "vega.search.schedulers.population": "Population",
    },
    ClassType.CALLBACK: {"vega.trainer.torch.replay": "PbtTrainerCallback"},
    ClassType.TRAINER: {"vega.trainer.torch.trainer": "Trainer"},
    ClassType.HOST_EVALUATOR: {"vega.trainer.torch.evaluator": "HostEvaluator"},
    ClassType.METRIC: {
        "vega.trainer.torch.metrics": "accuracy=Accuracy auc=Auc mse=MeanSquaredError r2score=R2Score SklearnMetrics",
    },
    ClassType.OPTIMIZER: {"torch.optim": "Momentum=SGD RMSProp=RMSprop"},
    ClassType.LR_SCHEDULER: {"vega.trainer.torch.schedule": "WarmupScheduler"},
    ClassType.LOSS: {"vega.trainer.torch.losses": "CrossEntropyLabelSmooth MixAuxiliaryLoss"},
    ClassType.NETWORK: {
        "vega.networks.resnet": "ResNet ResNetGeneral LinearClassificationHead",
        "vega.networks.simple_cnn": "SimpleCnn",
        "vega.networks.convnet": "ConvNet",
    },
    ClassType.DATASET: {
        "vega.datasets.digits": "Digits",
        "vega.datasets.mnist": "Mnist FashionMnist",
        "vega.datasets.cifar": "Cifar10 Cifar100",
    },
    ClassType.TRANSFORM: {
        "vega.datasets.transforms": "ToTensor Normalize Resize CenterCrop",
        "vega.datasets.augmentations": (
            "RandomCrop RandomHorizontalFlip RandomVerticalFlip RandomAffine RandomRotation Cutout"
        ),
    },
}

# kind -> (module, base class): every public subclass in the module counts as registered
NAMESPACES: dict[str, tuple[str, str]] = {
    ClassType.OPTIMIZER: ("torch.optim", "Optimizer"),
    ClassType.LR_SCHEDULER: ("torch.optim.lr_scheduler", "LRScheduler"),
    ClassType.LOSS: ("torch.nn.modules.loss", "_Loss"),
}
