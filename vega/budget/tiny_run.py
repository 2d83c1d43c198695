"""Running a pipeline in small, in a scratch folder, to time it and to meet its errors early."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from vega.budget.controller import listed_requests
from vega.budget.forecaster import Forecaster
from vega.budget.probing import Prober
from vega.budget.simulation import likely_models
from vega.errors import InputError, describe_with_place
from vega.execution.context import StepPlan
from vega.execution.trial_loop import explain, timed_out
from vega.report.models import Model
from vega.report.progress import Progress
from vega.report.records import Status, StepRecord, TrialRecord
from vega.report.server import ReportServer
from vega.storage.layout import TaskFolder
from vega.trainer.job import Role

_MOST_CANDIDATES = 40
_MOST_HANDED_ON = 6


class TinyRun:
    """`strict` makes any step that fails an error. Otherwise a function is let off, since it was cut short."""

    def __init__(self, reports: ReportServer, task: TaskFolder, progress: Progress, strict: bool) -> None:
        self._reports, self._task, self._progress, self._strict = reports, task, progress, strict
        self._names: list[str] = []
        self._inputs_are_real = True

    def probe(
        self, step: Forecaster, inputs: Sequence[Model], likely: Sequence[Model], seconds: float, patience: float
    ) -> tuple[list[Model], list[Model]]:
        """Return the models that were made, and as many as the step is likely to hand on. So are the inputs."""
        self._reports.store.save_step(StepRecord(name=step.name, type="", position=len(self._names)))
        context = replace(step.context, section=step.context.section.map_text(self._moved), inputs=inputs)
        self._names.append(step.name)
        asked, step.asks_users_strategy = step.asks_users_strategy, True
        try:
            if (sketch := step.sketch(likely)) is None:
                self._inputs_are_real = False
                return list(inputs), list(likely)
            with step.working(replace(context, reports=self._reports, progress=Progress())) as step_plan:
                assert step_plan is not None
                orders = listed_requests(step_plan, _MOST_CANDIDATES if step_plan.role is Role.SEARCH else None)
                if not orders:
                    raise InputError("its search algorithm proposes nothing")
                prober = Prober(step_plan, step.costs, orders, seconds, patience)
                trials = prober.run(sketch.placement)
                if step_plan.users_strategy:
                    step.costs.probed.orders, step.costs.probed.planned_trials = orders, sketch.planned_trials
                self._judge(step, trials, prober.gave_up, patience)
                made = self._publish(step_plan, [trial for trial in trials if trial.id in {o.trial for o in orders}])
        except Exception as error:
            if self._inputs_are_real and (self._strict or step.context.info.samples):
                raise InputError(f"step '{step.name}' fails in a tiny run: {describe_with_place(error)}") from error
            reason = describe_with_place(error).partition("\n")[0]
            step.costs.probed.unknown, self._inputs_are_real = f"it could not be tried in small: {reason}", False
            return list(inputs), list(likely)
        finally:
            step.asks_users_strategy = asked
        return made, likely_models(
            step_plan, step.costs, trials, 0
        ) if step_plan.role is Role.SEARCH else step.typical_models(sketch)

    def _judge(self, step: Forecaster, trials: list[TrialRecord], gave_up: bool, patience: float) -> None:
        failed = [t for t in trials if t.status is Status.FAILED and not timed_out(t)]
        if failed and len(failed) == len(trials):
            raise InputError(explain(failed[0]))
        if failed:
            cause = (failed[0].error or "").partition("\n")[0]
            self._progress.warning(
                f"[{step.name}] {len(failed)} of {len(trials)} tiny trials failed, first with: {cause}"
            )
        if gave_up and not step.costs.probed.observations:
            step.costs.probed.unknown = f"its trainer ended no epoch in {patience:g} seconds, and cannot be shortened"
        elif gave_up:
            step.doubt = f"a trial that took over {patience:g} seconds was cut off, so the step may take longer"

    def _publish(self, step_plan: StepPlan, trials: list[TrialRecord]) -> list[Model]:
        finished = [trial for trial in trials if trial.status is Status.FINISHED]
        self._inputs_are_real &= bool(finished) and step_plan.hands_on_trials
        self._reports.publish(step_plan.context.name, (finished or trials)[:_MOST_HANDED_ON])
        return self._reports.models(step_plan.context.name)

    def _moved(self, text: str) -> str:
        """Point a path into an earlier step's folders at the scratch folder instead."""
        assert self._reports.folder is not None
        path = Path(text)
        if any(
            path.is_relative_to(top / name) for name in self._names for top in (self._task.output, self._task.workers)
        ):
            return str(self._reports.folder.root / path.relative_to(self._task.root))
        return text


@contextmanager
def scratch_task(task: TaskFolder) -> Iterator[ReportServer]:
    """On the task's own disk if possible, since writing checkpoints is part of what is timed."""
    near = next(folder for folder in task.root.parents if folder.exists())
    with tempfile.TemporaryDirectory(prefix=".vega-tiny-", dir=near if os.access(near, os.W_OK) else None) as path:
        folder = TaskFolder(Path(path))
        folder.logs.mkdir()
        with ReportServer.writing(folder) as reports:
            yield reports
