"""Tracing a user's module must count nothing as free that costs time."""

import pytest
import torch
from torch import nn

from vega.networks.tracing import trace_macs


class After(nn.Linear):
    """A linear layer of 20 MACs, and then a function of its output and of a 3 x 4 matrix of weights."""

    def __init__(self, function):
        super().__init__(4, 4)
        self.function, self.matrix = function, nn.Parameter(torch.ones(3, 4))

    def forward(self, rows):
        return self.function(super().forward(rows), self.matrix)


@pytest.mark.parametrize(
    ("function", "macs"),
    [
        (lambda rows, matrix: rows @ matrix[0], 4),
        (lambda rows, matrix: torch.stack([row @ row for row in rows]), 4),
        (lambda rows, matrix: [torch.addmv(matrix[:, 0], matrix, row) for row in rows], 15),
        (lambda rows, matrix: (rows[:, None] * matrix).sum(2), 12),
        (lambda rows, matrix: rows @ (matrix * (matrix > 0)).T, 12),
        (lambda rows, matrix: nn.functional.interpolate(rows[:, None].softmax(2), 8, mode="linear").norm() * 2, 0),
    ],
)
def test_tracing_counts_products_however_they_are_written(function, macs):
    assert trace_macs(After(function), torch.ones(2, 4), 2) == 20 + macs


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda rows, matrix: nn.functional.bilinear(rows[:, :3], rows, matrix[None]), "trilinear"),
        (lambda rows, matrix: torch.cdist(rows, matrix, p=1), "cdist"),
        (lambda rows, matrix: torch.fft.rfft(rows), "fft"),
        (lambda rows, matrix: torch.ops.counting_test.kernel(rows), "counting_test.kernel"),
    ],
)
def test_tracing_refuses_an_operation_whose_cost_it_does_not_know(function, name):
    with pytest.raises(NotImplementedError, match=name):
        trace_macs(After(function), torch.ones(2, 4), 2)


@torch.library.custom_op("counting_test::kernel", mutates_args=())
def kernel(rows: torch.Tensor) -> torch.Tensor:
    return rows @ rows.T


def test_a_frozen_transformer_costs_as_much_as_one_that_learns():
    network = nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    learning = trace_macs(network, torch.zeros(2, 5, 8), 2)
    assert trace_macs(network.requires_grad_(False), torch.zeros(2, 5, 8), 2) == pytest.approx(learning, rel=0.05)
