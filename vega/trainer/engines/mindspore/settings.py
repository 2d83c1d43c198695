"""The keys of the `trainer` section that only MindSpore reads."""

from dataclasses import dataclass, field
from typing import Literal

from vega.config.binding import Count

ExportFormat = Literal["mindir", "ckpt"]


@dataclass(frozen=True, kw_only=True)
class MindSporeSettings:
    execute_mode: Literal["graph", "pynative"] = "graph"
    amp_level: Literal["O0", "O1", "O2", "O3", "auto"] = "O0"
    dataset_sink_mode: bool = False
    export: list[ExportFormat] | ExportFormat = field(default_factory=list)
    train_report_steps: Count = 10

    @property
    def formats(self) -> list[ExportFormat]:
        return [self.export] if isinstance(self.export, str) else self.export
