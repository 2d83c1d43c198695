"""From checked steps to their forecasters."""

from collections.abc import Sequence

from vega.config.node import typed
from vega.forecast.forecaster import Forecaster
from vega.forecast.step_costs import StepCosts
from vega.pipeline.check import CheckedStep
from vega.pipeline.load import Pipeline
from vega.report.progress import Progress
from vega.report.server import ReportServer
from vega.seeding import derive_seed
from vega.steps.context import StepContext


def step_context(pipeline: Pipeline, step: CheckedStep, seed: int, reports: ReportServer) -> StepContext:
    """Without inputs, and watched by nobody."""
    return StepContext(
        name=step.name,
        section=step.section,
        general=pipeline.general,
        quota=pipeline.quota,
        seed=derive_seed(seed, step.name),
        outlook=step.outlook,
        inputs=[],
        reports=reports,
        progress=Progress(),
        plugins=pipeline.plugins,
        pipeline=pipeline.root,
    )


def forecasters_of(pipeline: Pipeline, steps: Sequence[CheckedStep], seed: int) -> list[Forecaster]:
    found, latest = [], dict[str, StepCosts]()
    with ReportServer.writing(None) as nowhere:  # each simulation brings records of its own
        for step in steps:
            trainer = typed(step.section["trainer"])["type"]
            name = trainer.as_text.lower() if trainer.given else "trainer"
            name = getattr(step.outlook.search and step.outlook.search.algorithm, "own_trainer", None) or name
            context = step_context(pipeline, step, seed, nowhere)
            found.append(Forecaster(step.component, step.arguments, context, latest.get(name)))
            if found[-1].searches or name not in latest:
                latest[name] = found[-1].costs
    return found
