"""The kinds of component."""


class ClassType:
    """The kinds of component. They are plain strings, since plug-ins written for Vega pass the strings too."""

    TRAINER = "trainer"
    METRIC = "trainer.metric"
    OPTIMIZER = "trainer.optimizer"
    LR_SCHEDULER = "trainer.lr_scheduler"
    LOSS = "trainer.loss"
    CALLBACK = "trainer.callback"
    CALLBACK_FN = "trainer.callback.fn"
    EVALUATOR = "evaluator"
    HOST_EVALUATOR = "evaluator.host_evaluator"
    DEVICE_EVALUATOR = "evaluator.device_evaluator"
    SEARCH_ALGORITHM = "search_algorithm"
    SCHEDULER = "search_algorithm.scheduler"
    CODEC = "search_algorithm.codec"
    SEARCHSPACE = "searchspace"
    SCORE = "score"
    PIPE_STEP = "pipe_step"
    DATASET = "dataset"
    TRANSFORM = "dataset.transforms"
    PROBLEM = "dataset.problem"
    PREPROCESSOR = "preprocessor"
    NETWORK = "network"
    LAUNCHER = "launcher"
    MODEL = "fitted_model"
    QUOTA = "quota"
    GENERAL = "general"
    CONFIG = "CONFIG"
    PRETRAINED_HOOK = "pretrained_hook"
    PACKAGE = "package"
    GENERATOR = "generator"


def kind_label(kind: str) -> str:
    """Return the word that commands and messages use for a kind, such as `optimizer`."""
    return next((name.lower() for name, value in vars(ClassType).items() if name.isupper() and value == kind), kind)
