"""The records of a task, and the files that are views of them."""

from vega.lazy import lazy_names
from vega.report.server import ReportServer
from vega.report.views import ReportRecord

__all__ = ["ReportRecord", "ReportServer"]
__getattr__ = lazy_names(__name__, {"compat.reporting": "ReportClient"})  # where Vega has it
