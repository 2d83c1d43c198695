"""What a search has found so far, and the checkpoint from which it continues after a kill."""

from dataclasses import asdict, dataclass, field
from typing import Any

from vega.nas.subnetworks.probe import Head
from vega.nas.subnetworks.ranking import Probed, Speed
from vega.nas.subnetworks.recipe import Augmentation
from vega.nas.subnetworks.space import Candidate, Space
from vega.nas.subnetworks.tuning import Finalist
from vega.networks.families.backbone import Backbone
from vega.networks.families.convnet import ConvNet
from vega.networks.weights import read_tensors, write_tensors
from vega.trainer.job import JobContext

# The probes never change once they are stored, and the finalists do after each training.
_PROBES_NAME, _FINALISTS_NAME = "checkpoint_probes.pth", "checkpoint_finalists.pth"


@dataclass(kw_only=True)
class Progress:
    """The results of the ranking and the halving. A search that has no finalists yet is still ranking."""

    seconds: float  # that the search had when it began; infinite without a budget
    probed_count: int = 0  # of the images
    validating_count: int = 0
    speed: Speed = field(default_factory=Speed)
    augmentation: Augmentation = field(default_factory=Augmentation)
    probed: list[Probed] = field(default_factory=list)
    finalists: list[Finalist] = field(default_factory=list)

    @property
    def has_tuned(self) -> bool:
        """Whether any finalist has been fine-tuned."""
        return any(finalist.rounds for finalist in self.finalists)

    def save(self, context: JobContext) -> None:
        """Write the checkpoint into the trial's folder."""
        if not self.has_tuned:
            probes = [_stored(probed) | {"head": probed.head and vars(probed.head)} for probed in self.probed]
            write_tensors(context.folder / _PROBES_NAME, probes)
        parts = {"speed": asdict(self.speed), "augmentation": asdict(self.augmentation), "probed": None}
        stored = vars(self) | parts | {"finalists": [_stored(finalist) for finalist in self.finalists]}
        write_tensors(context.folder / _FINALISTS_NAME, stored)

    @classmethod
    def load(cls, context: JobContext, space: Space) -> "Progress | None":
        """Return the progress that an earlier attempt of the trial has saved, if it has."""
        if context.job.attempt == 1 or not (context.folder / _FINALISTS_NAME).exists():
            return None

        def restored(entry: dict[str, Any]) -> dict[str, Any]:
            settings, size = entry["candidate"]
            family = Backbone if settings.pop("type") == Backbone.__name__ else ConvNet
            head = {"head": Head(**entry["head"])} if entry.get("head") else {}
            return {**entry, **head, "candidate": space.candidate(family(**settings), size)}

        stored, probes = (read_tensors(context.folder / name) for name in (_FINALISTS_NAME, _PROBES_NAME))
        stored |= {
            "speed": Speed(**stored["speed"]),
            "augmentation": Augmentation(**stored["augmentation"]),
            "probed": [Probed(**restored(entry)) for entry in probes],
            "finalists": [Finalist(**restored(entry)) for entry in stored["finalists"]],
        }
        return cls(**stored)


def _stored(scored: Probed | Finalist) -> dict[str, Any]:
    candidate: Candidate = scored.candidate
    return vars(scored) | {"candidate": (candidate.desc, candidate.size)}
