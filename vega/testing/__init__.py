"""Contract tests for your plug-ins. Subclass a suite in a pytest file, under a name that starts with Test."""

from vega.lazy import require_extra

require_extra("testing", "vega.testing", "pytest")

import pytest  # noqa: E402

_SUITES = ("algorithms", "budget", "data", "engines", "models", "trainers")
pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in _SUITES))

from vega.testing.algorithms import AlgorithmContract, SearcherContract  # noqa: E402
from vega.testing.budget import BudgetContract, SimulatedMachine  # noqa: E402
from vega.testing.data import PreprocessorContract, TransformContract  # noqa: E402
from vega.testing.engines import EngineContract  # noqa: E402
from vega.testing.models import ModelContract, ProblemContract  # noqa: E402
from vega.testing.trainers import NetworkContract, TrainerContract  # noqa: E402

__all__ = [
    "AlgorithmContract", "BudgetContract", "EngineContract", "ModelContract", "NetworkContract", "PreprocessorContract",
    "ProblemContract", "SearcherContract", "SimulatedMachine", "TrainerContract", "TransformContract",
]  # fmt: skip
