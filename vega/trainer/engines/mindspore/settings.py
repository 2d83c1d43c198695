"""The formats that MindSpore exports."""

from vega.trainer.settings import ExportFormat as ExportFormat
