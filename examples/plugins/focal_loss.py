"""A loss."""

from torch import nn

from vega import ClassFactory, ClassType


@ClassFactory.register(ClassType.LOSS)
class FocalLoss(nn.Module):
    def __init__(self, gamma: float = 2.0):
        super().__init__()
        self.gamma = gamma

    def forward(self, output, target):
        entropy = nn.functional.cross_entropy(output, target, reduction="none")
        return ((1 - (-entropy).exp()) ** self.gamma * entropy).mean()
