"""Recording what a user's own step hands on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vega.errors import RunFailed
from vega.report import views
from vega.report.models import Model, read_models
from vega.report.records import PASSED_ON, Status, TrialRecord
from vega.steps.context import StepContext
from vega.storage.layout import weights_name
from vega.storage.plain_data import plain


def record_handover(context: StepContext, returned: Sequence[Model] | None) -> None:
    store, task = context.reports.store, context.reports.folder
    assert task is not None
    if returned is None and store.step(context.name).best:
        return  # it has published its own trials
    if returned is not None and not (isinstance(returned, Sequence) and all(isinstance(m, Model) for m in returned)):
        raise RunFailed(f"do() must return a list of vega.Model, or None, not {returned!r:.80}")
    folder = task.step_output(context.name)
    written = read_models(folder) if returned is None and folder.is_dir() else []
    passed_on = [
        replace(m, weights=own) if (own := folder / weights_name(m.id)).is_file() else m for m in context.inputs
    ]
    models = returned if returned is not None else written or passed_on
    if len({model.id for model in models}) < len(models):
        raise RunFailed("do() returned two models with the same id")
    records = [
        TrialRecord(
            id=m.id,
            status=Status.FINISHED,
            **{k: plain(getattr(m, k)) for k in ("hps", "desc", "performance", "fitted_to")},
        )
        for m in models
    ]
    views.publish(
        folder,
        [
            replace(Model.of(record, None), weights=m.weights and Path(m.weights))
            for record, m in zip(records, models, strict=True)
        ],
    )
    with store.transaction():
        for record in records:
            store.save_trial(context.name, record)
    message = store.step(context.name).message
    if models and returned is None and models == list(context.inputs):
        message = f"{PASSED_ON}: {message}" if message else PASSED_ON
    store.update_step(context.name, best=[model.id for model in models], message=message)
