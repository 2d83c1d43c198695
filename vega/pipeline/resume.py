"""Planning a resume: which stored steps are kept, extended or run again, and which edits to the file are refused."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vega.config.diagnostics import Diagnostics, suggestion
from vega.config.node import Node, Origin
from vega.pipeline.check import CheckedStep
from vega.pipeline.load import Pipeline
from vega.pipeline.options import Options
from vega.pipeline.resume_signature import report_changes, signature_of_step, trial_counts
from vega.report.records import Status, StepRecord
from vega.report.server import ReportServer
from vega.report.store import RecordStore


@dataclass(frozen=True)
class ResumePlan:
    """The changes to the records that a run begins with."""

    seed: int
    steps: list[StepRecord]
    set_aside: list[str]  # the steps whose results move to earlier/
    dropped: list[str]  # the steps that never started, whose records are deleted
    spent: float  # the task's running time so far, less that of the steps that are set aside


def plan_resume(
    pipeline: Pipeline,
    steps: Sequence[CheckedStep],
    options: Options,
    store: RecordStore | None,
    diagnostics: Diagnostics,
) -> ResumePlan:
    """Plan a resume by comparing the steps with their records; `store` is None for a new task. Writes nothing."""
    stored = {step.name: step for step in store.steps()} if store else {}
    names = [step.name for step in steps]
    if options.from_step is not None and options.from_step not in names:
        message = f"the pipeline has no step '{options.from_step}'{suggestion(options.from_step, names)}"
        diagnostics.error(Node(None, Origin("--from-step")), message)
    afresh = names[names.index(options.from_step) :] if options.from_step in names else []
    standing = {name for name, step in stored.items() if store and name not in afresh and _has_results(store, step)}
    for name in sorted(standing - set(names)):
        if not afresh:
            advice = "List it again, or set its results aside by naming the step to go on from with --from-step"
            diagnostics.error(pipeline.root["pipeline"], f"step '{name}' has run, but is no longer listed. {advice}")
        standing.remove(name)

    facts = store.task() if store else {}
    stored_seed = facts.get("seed", 0)
    seed = stored_seed if pipeline.general.seed is None else pipeline.general.seed
    if seed != stored_seed and standing:
        diagnostics.error(pipeline.root["general"]["seed"], f"the task ran with seed {stored_seed}, not {seed}")

    records, set_aside = [], [name for name in stored if name not in names or name in afresh]
    for position, step in enumerate(steps):
        signature, old = signature_of_step(step, pipeline.quota), stored.get(step.name)
        record = StepRecord(name=step.name, type=step.component.__name__, position=position)
        if store and old and step.name in standing:
            report_changes(step, old.basis, signature, diagnostics, options.accept_code_changes)
            recounted = trial_counts(old.basis) != trial_counts(signature)
            record = replace(_continued(step, old, recounted, options, store, diagnostics), position=position)
        elif old and step.name not in afresh:
            # Nothing of it is worth keeping, so it may change freely; if it has not, it goes on where it was.
            changes = Diagnostics()
            report_changes(step, old.basis, signature, changes, options.accept_code_changes)
            if changes.error_count or seed != stored_seed:
                set_aside.append(step.name)
            else:
                record = replace(old, position=position)
        info = step.info
        constraints = info.search.setup.constraint_texts if info.search else []
        record = replace(record, objectives=info.objectives, constraints=constraints, samples=info.data.samples)
        records.append(replace(record, basis=record.basis | signature))
    started = [name for name in set_aside if stored[name].started is not None]
    spent = facts.get("seconds", 0.0) - sum(stored[name].seconds for name in started)
    return ResumePlan(seed, records, started, [name for name in set_aside if name not in started], spent)


def apply_resume_plan(resume_plan: ResumePlan, reports: ReportServer) -> None:
    """Write a resume plan to the records, and move the files of the steps whose results it discards to earlier/."""
    store = reports.store
    finish_moving(reports)
    with store.transaction(sync=True):
        store.save_task(seed=resume_plan.seed, status=Status.RUNNING, message=None)
        for name in resume_plan.dropped:
            store.forget_step(name)
        set_aside(store, resume_plan.set_aside)
        for step in resume_plan.steps:
            store.save_step(replace(step, status=Status.INTERRUPTED) if step.status is Status.RUNNING else step)
    finish_moving(reports)


def set_aside(store: RecordStore, names: list[str]) -> None:
    """Archive steps' records, and note that `finish_moving` must move their files. Call it within a transaction."""
    if names:
        store.save_task(moving={"generation": store.set_aside(names), "steps": names})


def finish_moving(reports: ReportServer) -> None:
    """Move the files of archived steps to earlier/. If a crash interrupts this, the next call completes it."""
    moving, task = reports.store.task().get("moving"), reports.folder
    if not moving or task is None:
        return
    earlier = task.earlier(moving["generation"])
    for name in moving["steps"]:
        for path in task.files_of(name):
            target = earlier.root / path.relative_to(task.root)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
    reports.store.update_task(moving=None, sync=True)


def _has_results(store: RecordStore, step: StepRecord) -> bool:
    trials = (trial for trial in store.trials(step.name) if trial.status is not Status.FAILED)
    return step.status is Status.FINISHED or any(trial.status is Status.FINISHED or trial.epochs for trial in trials)


def _continued(
    step: CheckedStep, old: StepRecord, recounted: bool, options: Options, store: RecordStore, diagnostics: Diagnostics
) -> StepRecord:
    """Return the record of a step whose results are kept, marked as interrupted if it has further trials to run."""
    counts, planned = store.trial_counts(step.name), step.info.planned_trials
    if recounted and planned is not None and planned < (started := sum(counts.values())):
        node = step.written["search_algorithm"]["trials"]
        diagnostics.error(node, f"is {planned}, but {started} trials have run already")
    reopened = recounted or (options.retry_failed and Status.FAILED in counts)
    return replace(old, status=Status.INTERRUPTED) if reopened else old
