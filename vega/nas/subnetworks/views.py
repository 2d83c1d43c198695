"""Deciding whether the winner answers from two views of an image, which costs latency but no parameter."""

import torch

from vega.nas.subnetworks.probe import Task
from vega.nas.subnetworks.samples import Images
from vega.nas.subnetworks.space import Candidate
from vega.nas.subnetworks.tuning import Finalist
from vega.networks.families import Views
from vega.networks.torch_builder import build_layer
from vega.networks.torch_folding import folded

FEWEST_IMAGES, MOST_IMAGES = 30, 200
PASSES = 3  # of each image: one as it is, and one for each view
_TOLERANCE = 1.03  # for chance, and since the final training will accustom the network to shifts


def are_harmless(views: Views, winner: Finalist, validation: Images, task: Task, device: torch.device) -> bool:
    """Tell whether the winner scores about as well or better with these views. On aligned images it may not."""

    def loss(candidate: Candidate) -> float:
        assert winner.weights is not None
        module = build_layer(candidate.layers, candidate.shape)
        module.load_state_dict(winner.weights)
        quick = folded(module.to(device))
        with torch.no_grad():
            outputs = [quick(batch) for batch in validation.batches(candidate.size, device)]
        return task.calibrated_loss(torch.cat(outputs).cpu())

    return loss(winner.candidate.changed(views=views)) <= _TOLERANCE * loss(winner.candidate)
