"""An optimiser."""

import torch

from vega import ClassFactory, ClassType


@ClassFactory.register(ClassType.OPTIMIZER)
class SignDescent(torch.optim.Optimizer):
    def __init__(self, params, lr: float = 0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter -= group["lr"] * parameter.grad.sign()
