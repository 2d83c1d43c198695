"""Which callbacks a trainer has: those that the file names, and those that other keys or callbacks ask for."""

import inspect
from itertools import chain
from typing import Any

from vega.config.attributes import declared_config, private_config
from vega.config.binding import find_component
from vega.config.findings import Findings
from vega.config.node import Node
from vega.registry import ClassType
from vega.trainer.callbacks import REPLACEMENTS, Callback
from vega.trainer.job import Role
from vega.trainer.torch.augmenting import read_policy
from vega.trainer.torch.replay import PbaTrainerCallback, PbtTrainerCallback

# Vega's callbacks whose work is the loop's own here.
_PARTS_OF_THE_LOOP = """ModelBuilder RuntimeCallback ModelStatistics MetricsEvaluator ModelCheckpoint PerformanceSaver
    LearningRateScheduler ProgressLogger ReportCallback""".split()  # noqa: SIM905


def plan_callbacks(trainer: Node, role: Role, findings: Findings) -> tuple[type[Callback], ...]:
    node = trainer["callbacks"]
    found = _named(node, findings)
    if choosers := [callback for callback in found if callback.enable_callbacks]:
        lists = [_named(Node.of(chooser.enable_callbacks, node.origin), findings) for chooser in choosers]
        found = list(dict.fromkeys(chain(choosers, *lists)))
    disabled = {item.as_text for callback in found for item in Node.of(callback.disable_callbacks).items}
    found = [callback for callback in found if callback.__name__ not in disabled]
    if trainer["all_configs"].given and role is Role.TRAIN and PbtTrainerCallback not in found:
        found.append(PbtTrainerCallback)
    if read_policy(trainer["augment"], findings) and PbaTrainerCallback not in found:
        found.append(PbaTrainerCallback)
    for name in REPLACEMENTS:
        if len(providers := [callback.__name__ for callback in found if hasattr(callback, name)]) > 1:
            findings.error(node, f"{' and '.join(providers)} each replace {name}, and only one can")
    return tuple(found)


def declared_keys(owner: Any) -> list[str]:
    """Return the keys of the trainer section that a trainer class or a callback says it reads."""
    return [*owner.trainer_keys, *private_config(declared_config(owner))]


def _named(node: Node, findings: Findings) -> list[type[Callback]]:
    found: list[type[Callback]] = []
    for item in (item for item in node.items if item.as_text not in _PARTS_OF_THE_LOOP):
        callback = find_component(ClassType.CALLBACK, item, findings)
        for key, child in item.without("type").entries.items():
            findings.error(child, f"a callback takes no arguments; put '{key}' in the trainer section for it to read")
        if inspect.isclass(callback) and issubclass(callback, Callback):
            found.append(callback)
        elif callback is not None:
            findings.error(item, "a callback must extend vega.Callback")
    return found
