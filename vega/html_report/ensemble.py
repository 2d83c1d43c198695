"""The report's section on an ensemble: its curves, the importance of the columns, and the models that it chose from."""

from dataclasses import dataclass

from vega.html_report.plotting import MAIN, MUTED, Chart, Plotly, axis, label
from vega.report.answer import show_cost
from vega.report.assessment import Assessment, Points
from vega.report.ranking import is_finite, known_direction
from vega.report.score import Score
from vega.report.text import show_metric

_MOST_COLUMNS = 20


@dataclass(frozen=True)
class EnsembleViews:
    """The charts and the leaderboard of the section."""

    charts: list[Chart]
    metric: str
    rows: list[tuple[list[str], float]]  # the cells of each model, and its share in the ensemble


def ensemble_views(score: Score) -> EnsembleViews | None:
    """Arrange the assessment behind a score for the page, if there is one."""
    if (found := score.assessment) is None:
        return None
    scored = [row for row in found.leaderboard if is_finite(row["score"])]
    scored.sort(key=lambda row: row["score"], reverse=known_direction(found.metric) != "min")
    scored.sort(key=lambda row: not row["share"])  # so that no member is out of sight
    rows = [
        (
            [str(row["id"]), row["type"], show_metric(found.metric, row["score"]), str(row["folds"])]
            + [show_cost(name, row[key]) for name, key in (("parameters",) * 2, ("size", "bytes"), ("latency",) * 2)],
            row["share"],
        )
        for row in scored
    ]
    charts = [_importances(found), _roc(found), _calibration(found), _residuals(found)]
    return EnsembleViews([chart for chart in charts if chart], score.metric_in_words, rows)


def _trace(points: Points, mode: str, **marker: object) -> Plotly:
    across, up = zip(*points, strict=True)
    return {"x": across, "y": up, "mode": mode, "marker": {"color": MAIN, **marker}, "hoverinfo": "x+y"}


def _guide(across: list[float], up: list[float]) -> Plotly:
    return {"x": across, "y": up, "mode": "lines", "line": {"color": MUTED, "dash": "dot"}, "hoverinfo": "skip"}


def _layout(across: str, up: str) -> Plotly:
    return {"xaxis": axis(across), "yaxis": axis(up), "showlegend": False}


def _importances(found: Assessment) -> Chart | None:
    if not (shown := sorted(found.importances.items(), key=lambda entry: -entry[1])[:_MOST_COLUMNS][::-1]):
        return None
    names = {"tickvals": list(range(len(shown))), "ticktext": [label(name, 28) for name, _ in shown]}
    bars = {"type": "bar", "orientation": "h", "x": [value for _, value in shown], "y": names["tickvals"]}
    rest = f" The {len(shown)} largest of {len(found.importances):,} are shown." * (len(found.importances) > len(shown))
    return Chart(
        title="Which columns matter",
        note=f"How much the loss on held-out rows rises when one column is shuffled.{rest}",
        data=[bars | {"marker": {"color": MAIN}, "hoverinfo": "x"}],
        layout={"xaxis": axis("rise of the loss") | {"tickformat": ",.0%"}, "yaxis": names, "showlegend": False},
        height=max(300, 18 * len(shown) + 60),
    )


def _roc(found: Assessment) -> Chart | None:
    if not found.roc:
        return None
    return Chart(
        title="ROC curve",
        note="Each point is one threshold for the second class. Guessing gives the dotted line.",
        data=[_guide([0, 1], [0, 1]), _trace(found.roc, "lines")],
        layout=_layout("false positive rate", "true positive rate"),
    )


def _calibration(found: Assessment) -> Chart | None:
    if not found.calibration:
        return None
    return Chart(
        title="Calibration",
        note="Each point is a tenth of the answers. On the dotted line, a probability comes true as often as it says.",
        data=[_guide([0, 1], [0, 1]), _trace(found.calibration, "lines+markers")],
        layout=_layout("mean probability", "share that came true"),
    )


def _residuals(found: Assessment) -> Chart | None:
    if not found.residuals:
        return None
    predictions = [prediction for prediction, _ in found.residuals]
    return Chart(
        title="Residuals",
        note=f"Above the dotted line, the prediction was too low. {len(predictions):,} items are drawn.",
        data=[_guide([min(predictions), max(predictions)], [0, 0]), _trace(found.residuals, "markers", opacity=0.4)],
        layout=_layout("prediction", "true value less prediction"),
    )
