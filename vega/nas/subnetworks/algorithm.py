"""The settings of `SubnetworkSearch`, and how it completes its step. The search itself is one trial, in `trial`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import Field

from vega.config.binding import Count
from vega.config.diagnostics import config_error
from vega.config.node import Node, typed
from vega.errors import SettingError
from vega.nas.subnetworks.recipe import hyperparameters
from vega.nas.subnetworks.space import STAND_IN
from vega.networks.layers import DataShape
from vega.networks.published import BackboneName
from vega.search.algorithms import Algorithm
from vega.search.scheduler import FullLength
from vega.search.strategy import FixedTrials, SearchProblem, Strategy, TrialRequest

TICKS = 100  # the trial reports its progress as so many epochs
_USUAL_BACKBONES: tuple[BackboneName, ...] = (
    "mobilenetv3_small_100",
    "mobilenetv3_large_100",
    "efficientnet_b0",
    "mobilenetv4_conv_small",
    "mobilenetv2_100",
    "regnety_002",
    "mobilenetv3_small_050",
    "vit_small_patch14_dinov2",
)
_UNSUITED = ("scheduler", "warm_start", "screen", "initial", "constraints", "hand_on")


@dataclass(frozen=True, kw_only=True)
class SubnetworkSearch(Algorithm):
    """Rank parts of pretrained networks by linear probes, and fine-tune the best few by successive halving.

    It chooses the network, the image size and the augmentation, within `general.limits`.
    """

    # In the order in which they are tried. The first also scouts the image sizes, so it should be quick.
    backbones: list[BackboneName] = field(default_factory=lambda: list(_USUAL_BACKBONES))
    sizes: Annotated[list[Annotated[int, Field(ge=16, le=1024)]], Field(min_length=1)] | None = None
    finalists: Count | None = None
    mirror: Literal["auto", "none", "horizontal", "both"] = "auto"
    from_scratch: bool | Literal["auto"] = "auto"
    views: Literal["auto", "single"] = "auto"

    can_add_trials = False
    needs_network = True
    discovers_several = counts_time_as_epochs = True
    own_trainer = "_Subnetworks"

    def __post_init__(self) -> None:
        if self.trials:
            raise SettingError("trials", "follows from the budget here; `finalists` says how many are fine-tuned")
        if not self.backbones and self.from_scratch is False:
            raise SettingError("backbones", "is empty, and `from_scratch` is false, which leaves nothing to search")

    def shaped(self, step: Node, with_space: Callable[[Node], Node], data: DataShape | None) -> Node:
        dataset, trainer, algorithm = typed(step["dataset"]), step["trainer"], typed(step["search_algorithm"])
        parts = [dataset, *(dataset[part] for part in ("common", "train", "val", "test"))]
        refused = {
            "chooses the network itself, so it comes first and has no `model`": [step["model"]["model_desc"]],
            "has a space of its own; narrow it with `backbones` and `sizes`": [step["search_space"]],
            "chooses the transforms itself; steer it with `sizes` and `mirror`": [
                part[key] for part in parts for key in ("transforms", "image_size")
            ],
            "cross-validates by itself; remove this": [part["folds"] for part in parts],
            "searches within one trial; remove this": [
                *(algorithm[key] for key in _UNSUITED),
                *(trainer[key] for key in ("type", "epochs", "distributed", "mesh", "refit")),
            ],
        }
        for reason, nodes in refused.items():
            if node := next((node for node in nodes if node.given), None):
                raise config_error(node.origin, f"SubnetworkSearch {reason}")
        # The check and the forecasts of later steps need a network before the search has found one.
        stand_in = replace(STAND_IN, channels=1)  # whose one mean and deviation suit any number of channels
        fixed = [{"key": k, "type": "CATEGORY", "range": [v]} for k, v in hyperparameters(stand_in).items()]
        own = Node.of({"type": self.own_trainer, "epochs": TICKS}, algorithm.origin)
        space = Node.of({"hyperparameters": fixed}, algorithm.origin)
        return step.with_entries({"search_space": space, "trainer": trainer.with_entries(own.entries)})

    def strategy(self, problem: SearchProblem, scheduler: FullLength | None = None) -> Strategy:
        if len(problem.objectives) > 1:
            raise SettingError("objective_keys", "takes one metric here; put size and latency into general.limits")
        return FixedTrials([TrialRequest(trial=1, hps=problem.space.draw(problem.rng("stand-in")))])
