"""Vega's import paths, as lazy re-exports of our own classes."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# old module -> name -> our module, or None for what this version lacks. No real module may take these paths.
_REGISTRY: dict[str, str | None] = {"ClassFactory": "vega.registry", "ClassType": "vega.registry"}
OLD_PATHS: dict[str, dict[str, str | None]] = {
    "vega.common": {
        **_REGISTRY,
        "Config": "vega.config.attributes",
        "ConfigSerializable": "vega.compat.config",
        "TaskOps": "vega.storage.task_ops",
        **dict.fromkeys(["General", "UserConfig", "FileOps", "Status", "update_dict"]),
    },
    "vega.common.class_factory": _REGISTRY,
    "vega.common.general": {"General": None},
    "vega.core.search_algs": {"SearchAlgorithm": "vega.search.plugin", "EAConfig": None, "ParetoFront": None},
    "vega.core.search_algs.codec": {"Codec": None},
    "vega.core.search_space": {"SearchSpace": "vega.search.plugin", "SpaceSet": None},
    "vega.core.pipeline.pipe_step": {"PipeStep": "vega.steps.base"},
    "vega.core.pipeline.conf": {"PipeStepConfig": None, "PipelineConfig": None},
    "vega.trainer.trainer_base": {"TrainerBase": None},
    "vega.trainer.trainer": {"Trainer": "vega.trainer.torch.trainer"},
    "vega.trainer.conf": {"TrainerConfig": None},
    "vega.trainer.trial_agent": {"TrialAgent": None},
    "vega.datasets.common.dataset": {"Dataset": "vega.datasets.base"},
    "vega.datasets.conf.base": {"BaseConfig": None},
    "vega.datasets.conf.dataset": {"DatasetConfig": None},
    "vega.metrics.pytorch.metrics": {"MetricBase": "vega.trainer.metrics", "Metrics": None},
    "vega.model_zoo": {"ModelZoo": None},
    "vega.modules.module": {"Module": None},
    "vega.networks.model_config": {"ModelConfig": None},
    "vega.evaluator.conf": {"EvaluatorConfig": None},
}
_PARENTS = "core core.pipeline datasets.common datasets.conf metrics metrics.pytorch modules evaluator"
OLD_PATHS |= {f"vega.{parent}": {} for parent in _PARENTS.split()}


class _OldPathImporter:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in OLD_PATHS else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = OLD_PATHS[module.__name__]

        def look_up(name: str) -> Any:
            if name not in homes:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            if (home := homes[name]) is None:
                raise ImportError(f"Vega's {module.__name__}.{name} is not in this version of vega-nas")
            return getattr(importlib.import_module(home), name)

        vars(module)["__getattr__"] = look_up


def install_import_paths() -> None:
    sys.meta_path.append(_OldPathImporter())
