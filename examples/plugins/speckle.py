"""A transform. Without `batched` it would get one image at a time: a PIL picture before ToTensor, a tensor after."""

import torch

from vega import ClassFactory, ClassType


@ClassFactory.register(ClassType.TRANSFORM)
class Speckle:
    batched = True

    def __init__(self, amount: float = 0.1):
        self.amount = amount

    def __call__(self, images):
        return images + self.amount * torch.randn_like(images)
