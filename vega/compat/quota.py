"""`general.quota`, as Vega's plug-ins ask for it."""

from collections.abc import Mapping
from typing import Any

from vega.config.node import Node
from vega.config.quota import Quota
from vega.registry.scope import current_scope


class StepQuota:
    def __init__(self, quota: Quota, section: Node) -> None:
        from vega.steps.quota import Screen

        self._screen = Screen(quota, section, {})

    def verify_sample(self, model_desc: Mapping[str, Any]) -> bool:
        """Tell whether a network is within `general.quota`, on the step's data."""
        return self._screen.admits({}, Node.of(model_desc).plain())


def get_quota() -> StepQuota:
    """For a search algorithm or a step."""
    if (step := current_scope().step) is None:
        raise LookupError("the quota is known to search algorithms and steps, once they run")
    return StepQuota(step.quota, step.outlook.section)
