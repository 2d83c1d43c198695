"""Vega's import paths, as lazy re-exports of our own classes."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from vega.lazy import lazy_names

# old module -> our module -> names, with "Name=ours" where the two differ. No real module may take these paths.
_REGISTRY = {"registry": "ClassFactory ClassType"}
OLD_PATHS: dict[str, dict[str, str]] = {
    "vega.common": {
        **_REGISTRY,
        "config.attributes": "Config",
        "compat.config": "ConfigSerializable update_dict",
        "compat.files": "FileOps",
        "compat.reporting": "Status",
        "compat.views": "General UserConfig",
        "storage.task_ops": "TaskOps",
    },
    "vega.common.class_factory": _REGISTRY,
    "vega.common.general": {"compat.views": "General"},
    "vega.core.search_algs": {
        "search.plugin": "SearchAlgorithm",
        "compat.config": "EAConfig",
        "compat.search": "ParetoFront",
    },
    "vega.core.search_algs.codec": {"compat.search": "Codec"},
    "vega.core.search_space": {"search.plugin": "SearchSpace", "compat.search": "SpaceSet"},
    "vega.core.pipeline.pipe_step": {"steps.base": "PipeStep"},
    "vega.core.pipeline.conf": {"compat.views": "PipeStepConfig PipelineConfig"},
    "vega.trainer.trainer_base": {"trainer.torch.trainer": "TrainerBase=Trainer"},
    "vega.trainer.trainer": {"trainer.torch.trainer": "Trainer"},
    "vega.trainer.conf": {"compat.views": "TrainerConfig"},
    "vega.trainer.trial_agent": {"trainer.agent": "TrialAgent"},
    "vega.datasets.common.dataset": {"datasets.base": "Dataset"},
    "vega.datasets.conf.base": {"compat.config": "BaseConfig"},
    "vega.datasets.conf.dataset": {"compat.views": "DatasetConfig"},
    "vega.metrics.pytorch.metrics": {"trainer.metrics": "MetricBase", "compat.models": "Metrics"},
    "vega.model_zoo": {"compat.models": "ModelZoo"},
    "vega.modules.module": {"compat.models": "Module"},
    "vega.networks.model_config": {"compat.views": "ModelConfig"},
    "vega.evaluator.conf": {"compat.views": "EvaluatorConfig"},
}
_PARENTS = "core core.pipeline datasets.common datasets.conf metrics metrics.pytorch modules evaluator"
OLD_PATHS |= {f"vega.{parent}": {} for parent in _PARENTS.split()}


class _OldPathImporter:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in OLD_PATHS else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lazy_names(module.__name__, OLD_PATHS[module.__name__])


def install_import_paths() -> None:
    sys.meta_path.append(_OldPathImporter())
