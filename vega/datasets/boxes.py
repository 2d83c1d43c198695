"""`Boxes`, the form in which transforms move a batch's boxes with their images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vega.datasets.tensors import send

CLASS, IS_UNSURE = 4, 5  # the columns after a box's left, top, right and bottom
NOTHING = -1  # the class of a row that only fills a batch
_LEAST_VISIBLE = 0.4  # of a box's area. What shows less is neither to be found nor wrong to find


@dataclass(frozen=True)
class Boxes:
    """A tensor of (image, box, 6): the corners as fractions of the image's sides, the class, and whether it is unsure.

    An unsure box, such as a crowd or a difficult object, counts neither as an object nor as background.
    """

    rows: Tensor

    def moved(self, matrices: Tensor) -> "Boxes":
        """Return the smallest upright boxes around these, in images that `BatchTransform.matrices` describe."""
        matrices = send(matrices, self.rows.device).to(self.rows.dtype)
        left, top, right, bottom = (self.rows[..., :4] * 2 - 1).unbind(2)
        corners = torch.stack([left, top, right, top, left, bottom, right, bottom], 2).unflatten(2, (4, 2))
        forward = torch.linalg.inv_ex(matrices[..., :2]).inverse  # which, unlike `inv`, does not wait for a GPU
        moved = ((corners - matrices[:, None, None, :, 2]) @ forward.mT[:, None] + 1) / 2
        return Boxes(clipped(torch.cat([moved.amin(2), moved.amax(2), self.rows[..., CLASS:]], 2)))


def clipped(rows: Tensor) -> Tensor:
    """Cut boxes off at the image's edges. One that has mostly left it becomes unsure, and one outside is dropped."""
    inside = rows[..., :4].clamp(0, 1)
    before, after = ((own[..., 2:4] - own[..., :2]).prod(-1) for own in (rows, inside))
    classes = rows[..., CLASS].masked_fill(after <= 0, NOTHING)
    is_unsure = rows[..., IS_UNSURE].masked_fill(after < _LEAST_VISIBLE * before, 1)
    return torch.cat([inside, classes[..., None], is_unsure[..., None]], -1)
