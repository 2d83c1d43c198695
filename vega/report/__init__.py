"""The records of a task, and the output files and displays that are derived from them."""

from vega.report.server import ReportServer
from vega.report.views import ReportRecord

__all__ = ["ReportRecord", "ReportServer"]
