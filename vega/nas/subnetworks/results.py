"""Turning what a search has scored into records, with weights for the winner and for the curve of error and cost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from vega.execution.journal import FINDINGS_KEY, DiscoveredCandidate, candidate_weights_name
from vega.nas.subnetworks.ranking import Probed, Ranking
from vega.nas.subnetworks.recipe import hyperparameters
from vega.nas.subnetworks.space import Candidate, Space
from vega.nas.subnetworks.tuning import Finalist, plan_for
from vega.networks.families import Views
from vega.networks.families.backbone import Backbone
from vega.networks.public_weights import origin_of
from vega.networks.weights import snapshot_weights, write_tensors
from vega.report.records import EXPORTABLE_KEY, PROBE, STAGE_KEY, TUNED
from vega.search.space import Sample
from vega.storage.layout import weights_name
from vega.trainer.job import JobContext
from vega.trainer.lineage import BALANCED, ORIGIN

SCORES_FILE = "teacher_scores.pth"
_TEACHERS_WEIGHT = 0.7
_POINTS = 4  # that are kept from each front: that of error against size, and that of error against work


@dataclass(frozen=True)
class Results:
    """Makes the records of a search. `fitted_to` is the stand-in's, which differs only in the size of its images."""

    context: JobContext
    space: Space
    ranking: Ranking
    fitted_to: dict[str, Any]
    is_balanced: bool
    recipe: Callable[[Candidate], Sample]
    views: Views  # that the winner takes of an image from now on

    def discovered(
        self, finalists: Sequence[Finalist], teacher: Probed | None, findings: list[str]
    ) -> list[DiscoveredCandidate]:
        """Return the winner, the other finalists that were fine-tuned, and every probed candidate, best first."""
        winner, probed = finalists[0], sorted(self.ranking.found, key=lambda each: each.loss)
        tuned = [finalist for finalist in finalists if finalist.metrics]
        if not winner.metrics:  # it has won on its probe alone
            probed.sort(key=lambda each: each.candidate != winner.candidate)
        kept = _front(probed, lambda each: each.measure.parameters) + _front(probed, lambda each: each.work)
        records = [
            self._exportable(self._record(each, TUNED), each.candidate, each.weights, place)
            for place, each in enumerate(tuned)
        ]
        for each in probed:
            record = self._record(each, PROBE)
            if not records or any(each is point for point in (*kept, teacher)):
                weights = (
                    snapshot_weights(self.ranking.network(each.candidate, each.head)) if records else winner.weights
                )
                record = self._exportable(record, each.candidate, weights, len(records))
            records.append(record)
            if each is teacher:
                findings.append(f"training also learns from {each.candidate}, which is past the limits")
                records[0] = replace(records[0], hps=records[0].hps | self._distilling(len(records) - 1))
        return [
            replace(records[0], is_stopped=False, extras=records[0].extras | {FINDINGS_KEY: findings}),
            *records[1:],
        ]

    def _distilling(self, place: int) -> Sample:
        """Return the hyperparameters for learning from the record at this place, and from its stored scores."""
        workers, own = f"{{local_base_path}}/workers/{self.context.setup.name}", self.context.job.trial
        trial = own + place  # discovered trials are numbered in their order
        return {
            "trainer.distill.teacher": f"{workers}/{trial}/{weights_name(trial)}",
            "trainer.distill.scores": f"{workers}/{own}/{SCORES_FILE}",
            "trainer.distill.weight": _TEACHERS_WEIGHT,
        }

    def _record(self, scored: Finalist | Probed, stage: str) -> DiscoveredCandidate:
        candidate = scored.candidate
        cost, size = self.space.unmeasured_cost(candidate), candidate.measure
        performance = scored.metrics | {"parameters": size.parameters, "macs": size.macs, "file_bytes": cost.bytes}
        extras: dict[str, Any] = {STAGE_KEY: stage, "file_form": cost.form}
        if isinstance(scored, Probed) and not scored.is_within_limits:
            extras["over_limits"] = True
        return DiscoveredCandidate(hyperparameters(candidate), performance, extras=extras, is_stopped=True)

    def _exportable(
        self, record: DiscoveredCandidate, candidate: Candidate, weights: dict[str, Tensor] | None, place: int
    ) -> DiscoveredCandidate:
        """Add all that exporting or training a candidate needs, and its file's measured latency."""
        write_tensors(self.context.folder / (name := candidate_weights_name(place)), weights)
        hps = self.recipe(candidate)
        if place == 0 and self.views != "single":
            hps, candidate = hps | {"network.views": self.views}, candidate.changed(views=self.views)
        cost = None if "over_limits" in record.extras else self.space.cost(candidate)
        cost = cost or self.space.unmeasured_cost(candidate)
        measured = {"file_bytes": cost.bytes, "file_latency": self.space.latency(candidate, cost)}
        return replace(
            record,
            hps=hps,
            performance=record.performance | measured | {"macs": candidate.measure.macs},
            weights=name,
            fitted_to=self._fitted_to(candidate, hps),
            extras=record.extras | {EXPORTABLE_KEY: True, "file_form": cost.form},
        )

    def _fitted_to(self, candidate: Candidate, hps: Sample) -> dict[str, Any]:
        data = plan_for(self.context, hps).data
        preprocessing = self.fitted_to["preprocessing"] | {"transforms": data.splits["test"].transforms_as_data()}
        if data.reader("train"):  # which decodes files to the size that the transforms ask for
            preprocessing |= {"rows": candidate.size, "columns": candidate.size}
        facts = self.fitted_to | candidate.data.to_json() | {"preprocessing": preprocessing}
        if isinstance(candidate.network, Backbone):
            facts[ORIGIN] = origin_of(candidate.network.published)
        return facts | ({BALANCED: True} if self.is_balanced else {})


def _front(best_first: Sequence[Probed], cost_of: Callable[[Candidate], float]) -> list[Probed]:
    """Return a few candidates that no other beats in both loss and cost, each at most half as costly as the last."""
    points: list[Probed] = []
    for probed in best_first:
        if probed.head and cost_of(probed.candidate) <= (cost_of(points[-1].candidate) / 2 if points else math.inf):
            points.append(probed)
    return points[:_POINTS]
