"""What an export holds, and how closely its forms must agree."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vega.config.node import Node
from vega.config.values import Count, NonNegative
from vega.errors import SettingError
from vega.extras import require_extra


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    onnx: bool = True
    int8: bool = False
    tolerance: NonNegative = 1e-3  # of an output, as a part of the largest
    int8_tolerance: NonNegative = 0.02  # of the main metric
    max_items: Count = 10_000  # of the validation split

    def __post_init__(self) -> None:
        if self.int8 and not self.onnx:
            raise SettingError("int8", "is made from the ONNX file, so it needs that too")

    def require_packages(self) -> None:
        if self.onnx:
            require_extra("onnx", "an export to ONNX", "onnx", "onnxruntime", "onnxscript")


def has_data(section: Node) -> bool:
    """Tell whether a step has data to check an export on: itself, in its tasks, or in its cells."""
    cells = (section["pipe_step"]["matrix"], *section["pipe_step"]["include"].items)
    in_cells = any(key in ("dataset", "dataset.type") for cell in cells for key in cell.entries)
    return section["dataset"].given or section["pipe_step"]["tasks"].given or in_cells


def own_section(section: Node, hps: Mapping[str, Any]) -> Node:
    """Of a step with several tasks, return the one whose model has these hyperparameters."""
    return section[str(hps.get("task"))] if section["pipe_step"]["tasks"].given else section
