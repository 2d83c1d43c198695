import pytest
import torch
from helpers import digits, one_trial, performance
from torch import nn

from vega.networks.muon import MuonAdamW

SETTINGS = {"lr": 0.02, "weight_decay": 0.1}


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (12, 3, 1, 1)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_kernels_move_as_under_torchs_muon_and_the_rest_as_under_its_adamw(shape, layout):
    torch.manual_seed(0)
    start = [torch.randn(shape).to(memory_format=layout), torch.randn(8, 1, 3, 3), torch.randn(5, 4), torch.randn(5)]
    ours = [nn.Parameter(weight.clone()) for weight in start]
    theirs = [nn.Parameter(weight.clone()) for weight in (start[0].flatten(1), *start[1:])]
    optimizers = [
        MuonAdamW(ours, **SETTINGS),
        torch.optim.Muon(theirs[:1], adjust_lr_fn="match_rms_adamw", **SETTINGS),
        torch.optim.AdamW(theirs[1:], **SETTINGS),
    ]
    for _ in range(5):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    moved = theirs[0] - start[0].flatten(1)
    assert (ours[0].flatten(1) - theirs[0]).norm() < 0.05 * moved.norm()  # torch's rounds to bf16
    torch.testing.assert_close(ours[1:], theirs[1:])


def test_a_paused_training_goes_on_exactly():
    desc = {"type": "ConvNet", "stages": 2, "widths": 4, "pooling": "before_norm"}
    section = digits(desc=desc, epochs=2, max_train_steps=5, optimizer="MuonAdamW", lr_scheduler="OneCycleLR")
    _, history = one_trial(section, pause_at=1)
    assert performance(section, attempt=2, history=history) == performance(section, folder="whole")
