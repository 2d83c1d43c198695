"""Choosing a teacher among the candidates past the limits, and scoring every image with it once."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vega.datasets.sources import RowSource
from vega.datasets.splits import Split
from vega.nas.subnetworks.ranking import Probed, Ranking
from vega.nas.subnetworks.samples import Images, read_pixels
from vega.networks.bf16 import has_bf16
from vega.networks.torch_folding import folded

_TEACHERS_LEAD = 0.85
_IMAGES_AT_ONCE = 256


def choose_teacher(ranking: Ranking, probe_loss: float, tuned_loss: float, seconds: float) -> Probed | None:
    """Return a candidate past the limits that could teach a student with these losses, in so many seconds."""
    # A teacher is only probed. It helps even if the fine-tuned winner has caught up with it.
    needed = min(_TEACHERS_LEAD * probe_loss, tuned_loss / _TEACHERS_LEAD)
    past = [probed for probed in ranking.found if probed.head and not probed.is_within_limits]
    able = [each for each in past if each.loss <= needed and ranking.teaching_seconds(each.candidate) <= seconds]
    return min(able, key=lambda probed: probed.loss, default=None)


def score_images(
    ranking: Ranking, teacher: Probed, split: Split, side: int, has_time: Callable[[], bool]
) -> dict[str, Tensor] | None:
    """Return the teacher's scores as `StoredScores` holds them, or None if time has run out."""
    device, size = ranking.device, teacher.candidate.size
    module, scores = folded(ranking.network(teacher.candidate, teacher.head)).to(device), dict[str, Tensor]()
    body, head = module[:-2], module[-2:]  # type: ignore[index]
    for part in split.parts:
        source, positions = part.source, np.asarray(part.indices)
        assert isinstance(source, RowSource)
        table = scores.setdefault(source.digest, torch.full((len(source), teacher.candidate.outputs), math.nan))
        if teacher.outputs is not None:
            probed = {row: place for place, (own, row) in enumerate(ranking.images.origins) if own is source}
            table[list(probed)] = teacher.outputs[list(probed.values())]
            positions = np.setdiff1d(positions, list(probed))
        for start in range(0, len(positions), _IMAGES_AT_ONCE):
            rows, features = positions[start : start + _IMAGES_AT_ONCE], []
            for batch in Images(read_pixels(source, rows, side), source.targets[rows]).batches(size, device):
                if not has_time():
                    return None
                with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device)):
                    features.append(body(batch))
                ranking.after_batch()
            table[rows] = head(torch.cat(features).float()).cpu()
    return scores
