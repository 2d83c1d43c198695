"""Pipelines for neural architecture search. What `__all__` names is public, and is imported on first use."""

import sys
from typing import TYPE_CHECKING

if sys.platform == "win32":  # before any import that needs POSIX's file locks, signals or process groups
    raise ImportError(
        "vega-nas runs on Linux and macOS. On Windows, run `wsl --install`, and install vega-nas inside WSL.",
        name="vega",
    )

from vega.compat import install_import_paths
from vega.lazy import lazy_names
from vega.version import VERSION as __version__

if TYPE_CHECKING:
    from vega.api import compress, estimate, fit, get_network, load_model, optimize, predict, run
    from vega.budget.estimate import Estimate
    from vega.config.diagnostics import ConfigError
    from vega.datasets.base import Dataset
    from vega.datasets.preprocessor import Preprocessor
    from vega.datasets.transforms import BatchTransform
    from vega.errors import InputError, RunFailed, VegaError
    from vega.models.base import Estimator, FittedModel
    from vega.networks.marks import choose, choose_layer
    from vega.pipeline.result import FitResult, RunResult
    from vega.pipeline.study import Study
    from vega.presets.compress_result import CompressResult
    from vega.problems.base import ProblemType
    from vega.registry import ClassFactory, ClassType
    from vega.report.models import Model
    from vega.report.server import ReportServer
    from vega.search.distributions import Choice, Float, Int
    from vega.search.plugin import SearchAlgorithm
    from vega.search.searcher import Searcher
    from vega.search.strategy import EpochResult, SearchProblem
    from vega.steps.base import PipeStep
    from vega.trainer.agent import TrialAgent
    from vega.trainer.callbacks import Callback
    from vega.trainer.engines.torch.trainer import Trainer
    from vega.trainer.function import Trial
    from vega.trainer.metrics import MetricBase

_HOMES = {
    "api": "compress estimate fit get_network load_model optimize predict run",
    "config.diagnostics": "ConfigError",
    "datasets.base": "Dataset",
    "errors": "InputError RunFailed VegaError",
    "budget.estimate": "Estimate",
    "models.base": "Estimator FittedModel",
    "networks.marks": "choose choose_layer",
    "pipeline.result": "FitResult RunResult",
    "pipeline.study": "Study",
    "presets.compress_result": "CompressResult",
    "search.distributions": "Choice Float Int",
    "problems.base": "ProblemType",
    "registry": "ClassFactory ClassType",
    "report.models": "Model",
    "report.server": "ReportServer",
    "search.plugin": "SearchAlgorithm",
    "steps.base": "PipeStep",
    "trainer.callbacks": "Callback",
    "trainer.metrics": "MetricBase",
    "trainer.engines.torch.trainer": "Trainer",
    "trainer.function": "Trial",
    "trainer.agent": "TrialAgent",
    "datasets.transforms": "BatchTransform",
    "search.searcher": "Searcher",
    "search.strategy": "EpochResult SearchProblem",
    "datasets.preprocessor": "Preprocessor",
}
_VEGAS_NAMES = {
    "compat.models": "get_dataset",
    "compat.environment": """set_backend get_devices is_cpu_device is_gpu_device is_npu_device is_torch_backend
        is_tf_backend is_ms_backend module_existed FileOps""",
    "trainer.standalone": "get_trainer",
    "compat.search": "get_quota",
    "compat.config": "init_cluster_args",
}

__all__ = [
    "BatchTransform", "Callback", "Choice", "ClassFactory", "ClassType", "CompressResult", "ConfigError", "Dataset",
    "EpochResult", "Estimate", "Estimator", "FitResult", "FittedModel", "Float", "InputError", "Int", "MetricBase",
    "Model", "PipeStep", "Preprocessor", "ProblemType", "ReportServer", "RunFailed", "RunResult", "SearchAlgorithm",
    "SearchProblem", "Searcher", "Study", "Trainer", "Trial", "TrialAgent", "VegaError", "__version__", "choose",
    "choose_layer", "compress", "estimate", "fit", "get_network", "load_model", "optimize", "predict", "run",
]  # fmt: skip

install_import_paths()
__getattr__ = lazy_names(__name__, _HOMES | _VEGAS_NAMES)


def __dir__() -> list[str]:
    return list(__all__)
