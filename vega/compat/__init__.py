"""Compatibility with Huawei's Vega: the modules and names that its programs import, mapped to our own packages.

Those packages never import this one. `install_import_paths` adds Vega's names to them, each imported on first use.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from vega.compat.networks import TorchNetworks
from vega.lazy import FilelessModules, lazy_names, wrap_imports

# Vega's module -> our module -> names, with "Name=ours" where the two differ. No real module may take these paths.
_REGISTRY = {"registry": "ClassFactory ClassType"}
OLD_PATHS: dict[str, dict[str, str]] = {
    "vega.common": {
        **_REGISTRY,
        "config.attributes": "Config",
        "compat.config": "ConfigSerializable update_dict General UserConfig",
        "compat.environment": "FileOps",
        "compat.reporting": "Status",
        "storage.layout": "TaskOps",
    },
    "vega.common.class_factory": _REGISTRY,
    "vega.common.general": {"compat.config": "General"},
    "vega.core.search_algs": {
        "search.plugin": "SearchAlgorithm",
        "compat.config": "EAConfig",
        "compat.search": "ParetoFront",
    },
    "vega.core.search_algs.codec": {"compat.search": "Codec"},
    "vega.core.search_space": {"search.plugin": "SearchSpace", "compat.search": "SpaceSet"},
    "vega.core.pipeline.pipe_step": {"steps.base": "PipeStep"},
    "vega.core.pipeline.conf": {"compat.config": "PipeStepConfig PipelineConfig"},
    "vega.trainer.trainer_base": {"trainer.engines.torch.trainer": "TrainerBase=Trainer"},
    "vega.trainer.trainer": {"trainer.engines.torch.trainer": "Trainer"},
    "vega.trainer.conf": {"compat.config": "TrainerConfig"},
    "vega.trainer.trial_agent": {"trainer.agent": "TrialAgent"},
    "vega.datasets.common.dataset": {"datasets.base": "Dataset"},
    "vega.datasets.conf.base": {"compat.config": "BaseConfig"},
    "vega.datasets.conf.dataset": {"compat.config": "DatasetConfig"},
    "vega.metrics.pytorch.metrics": {"trainer.metrics": "MetricBase", "compat.models": "Metrics"},
    "vega.model_zoo": {"compat.models": "ModelZoo"},
    "vega.modules.module": {"compat.models": "Module"},
    "vega.networks.model_config": {"compat.config": "ModelConfig"},
    "vega.evaluator.conf": {"compat.config": "EvaluatorConfig"},
}
# The same, for modules that both Vega and we have.
_ADDED_NAMES = {"vega.report": {"compat.reporting": "ReportClient"}, "vega.datasets": {"compat.models": "Adapter"}}


def install_import_paths() -> None:
    """Make Vega's modules and names importable. `import vega` calls this."""
    sys.meta_path.append(FilelessModules(OLD_PATHS, _add_names))
    sys.meta_path.append(TorchNetworks())
    wrap_imports({**dict.fromkeys(_ADDED_NAMES, _adding_names), "vega.registry.factory": _adding_builders})


def _add_names(module: ModuleType) -> None:
    vars(module)["__getattr__"] = lazy_names(module.__name__, (OLD_PATHS | _ADDED_NAMES)[module.__name__])


@contextmanager
def _adding_names(module: ModuleType) -> Iterator[None]:
    yield
    _add_names(module)


@contextmanager
def _adding_builders(factory: ModuleType) -> Iterator[None]:
    """Make `get_instance` return a built network or dataset, as in Vega. Our registered classes only describe one."""
    yield
    vega = sys.modules["vega"]
    factory.set_builder(factory.ClassType.NETWORK, lambda *args, **kwargs: vega.get_network(*args, **kwargs))
    factory.set_builder(factory.ClassType.DATASET, lambda *args, **kwargs: vega.get_dataset(*args, **kwargs))
