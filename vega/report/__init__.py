"""The records of a task, and the files that are views of them."""

from vega.report.server import ReportServer
from vega.report.views import ReportRecord

__all__ = ["ReportRecord", "ReportServer"]
