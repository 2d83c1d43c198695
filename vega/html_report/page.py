"""Writes report.html. The text is a Jinja template that escapes everything; a script draws the charts and tables."""

import importlib.resources
import importlib.util
import shlex
from collections import Counter
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from vega.html_report.charts import all_charts
from vega.html_report.classes import class_views
from vega.html_report.drawing import draw
from vega.html_report.ensemble import ensemble_views
from vega.html_report.task import Task, further_metrics, main_figures, problem_panel, trial_table
from vega.html_report.tradeoff import tradeoff_of
from vega.inference.best_model import BestModel
from vega.inference.export_folder import export_table
from vega.report.answer import Answer, answer_of
from vega.report.gain import comparison_of
from vega.report.records import Status, TimeLeft, passed_on
from vega.report.server import ReportServer
from vega.report.status import effective_status, task_state
from vega.report.text import counted, printable, show_left, show_seconds, show_value, shown_hps
from vega.storage.files import nearby, write_text
from vega.storage.plain_data import to_json

if TYPE_CHECKING:
    from jinja2 import Template

_OWN_BYTES = 300_000  # roughly what a page holds apart from Plotly
_MOST_CAUSES = 3


def write_page(reports: ReportServer, has_driver: bool, path: Path | None = None) -> Path:
    """Write a task's HTML report and return its path. `has_driver` is whether the task's driver is still alive."""
    assert reports.folder is not None
    with reports.store.reading():
        content = _content(reports, reports.folder.root, has_driver)
    own = importlib.resources.files(__package__)
    trusted = {name: own.joinpath(f"report.{name}").read_text(encoding="utf-8") for name in ("css", "js")}
    text = _template().render(**content, **trusted, library=_library().read_text(encoding="utf-8"))
    write_text(path := path or reports.folder.page, text)
    return path


def page_bytes() -> int:
    """Return the rough size of report.html in bytes, for the forecast of disk space."""
    return _library().stat().st_size + _OWN_BYTES


def _library() -> Path:
    """Plotly's script, which its Python package carries for use without a network."""
    spec = importlib.util.find_spec("plotly")
    assert spec is not None
    return Path(spec.origin or "").with_name("package_data") / "plotly.min.js"


@cache
def _template() -> "Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"seconds": show_seconds, "value": show_value, "counted": counted, "printable": printable}
    environment.filters |= {"hps": shown_hps, "percent": "{:.1%}".format, "number": "{:,}".format}
    return environment.get_template("report.html")


def _content(reports: ReportServer, root: Path, has_driver: bool) -> dict[str, object]:
    task, best = Task(reports.store), BestModel.of(reports)
    facts, lead = task.facts, answer_of(reports, best) if best else None
    ensemble = ensemble_views(lead.score) if lead and lead.score else None
    tradeoff = None if ensemble else tradeoff_of(task, reports, best.model.id if best else None)
    charts = all_charts(task, reports.store, tradeoff.step if tradeoff else None)
    first = tradeoff or ensemble
    in_page_order = [*(first.charts if first else ()), *(chart for group in charts.values() for chart in group)]
    tables = [trial_table(step, has_driver) for step in task.steps if step.ran and not passed_on(step.record.message)]
    data = {"charts": [vars(chart) for chart in in_page_order if chart.data], "tables": tables}
    comparisons = ((step.name, comparison_of(reports.store, step.record)) for step in task.steps)
    status = task_state(facts, has_driver)
    return {
        "name": root.name,
        "status": status,
        "facts": facts,
        "left": show_left(TimeLeft(**facts["left"]).now()) if status == "running" and facts.get("left") else None,
        "written": datetime.now().isoformat(" ", "minutes"),
        "steps": [(step, effective_status(step.record.status, has_driver)) for step in task.steps],
        "causes": _common_errors(task),
        "leader": None if best else next(((s, s.scored[0]) for s in reversed(task.steps) if s.scored), None),
        "best": best,
        "answer": _answer(best, lead) if best and lead else None,
        "ensemble": ensemble,
        "tradeoff": tradeoff,
        "comparisons": [(name, comparison) for name, comparison in comparisons if comparison],
        "charts": {title: group for title, group in charts.items() if group},
        "tables": tables,
        "repeat": _repeat(task, root),
        # In a script element only `<` could end the text, and JSON may spell that otherwise.
        "data": to_json(data).replace("<", "\\u003c"),
    }


def _answer(best: BestModel, answer: Answer) -> dict[str, object]:
    model, score = best.model, answer.score
    return {
        "lead": answer,
        "file": nearby(answer.file) if answer.file else None,
        "figures": main_figures(best, answer),
        "metrics": further_metrics(best, score),
        "classes": class_views(score.results) if score and score.results else None,
        "panel": problem_panel(model),
        "hps": model.hps,
        "folder": repr(str(nearby(best.task_dir))),
        "export": (*export_table(best.export), best.export.card["checked_on"]) if best.export else None,
        "stages": draw(best),
        "desc": _as_yaml(model.desc) if model.desc else None,
    }


def _common_errors(task: Task) -> list[tuple[tuple[str, str], int]]:
    """Return the commonest errors as (step, first line), each with its count."""
    failed = ((step, trial) for step in task.steps for trial in step.trials if trial.status is Status.FAILED)
    errors = Counter((step.name, (trial.error or "").partition("\n")[0][:300]) for step, trial in failed)
    return errors.most_common(_MOST_CAUSES)


def _repeat(task: Task, root: Path) -> dict[str, object]:
    run = task.last_run
    file = run.get("file", "pipeline.yml")
    source = run.get("source")  # None for a mapping
    original = str(nearby(Path(run.get("home", ""), source or "")))
    resume = ["vega-run", original, "-t", root.name, "--output", str(nearby(root.parent)), "--resume"]
    versions = {"vega-nas": run.get("version"), "Python": run.get("python"), **run.get("packages", {})}
    return {
        "config": _as_yaml(run.get("config", {})),
        "command": shlex.join(["vega-run", file, "-t", f"{root.name}-again", "--seed", str(task.facts.get("seed", 0))]),
        "resume": shlex.join(resume) if source else None,
        "file": file,
        "versions": {name: version for name, version in versions.items() if version},
        "machine": run.get("machine"),
        "runs": len(task.facts.get("runs", [])),
    }


def _as_yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100)
