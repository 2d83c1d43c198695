"""The tests that our own parts pass, for yours. Subclass one in a pytest file, under a name that starts with Test."""

from vega.extras import require_extra

require_extra("testing", "vega.testing", "pytest")

import pytest  # noqa: E402

pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ("algorithms", "networks", "trainers", "trials")))

from vega.testing.algorithms import AlgorithmContract  # noqa: E402
from vega.testing.networks import NetworkContract  # noqa: E402
from vega.testing.trainers import TrainerContract  # noqa: E402

__all__ = ["AlgorithmContract", "NetworkContract", "TrainerContract"]
