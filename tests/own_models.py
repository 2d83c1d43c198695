"""Modules and data as users have them, for the tests of compression and of objects in a pipeline."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.norm = nn.BatchNorm2d(width)

    def forward(self, features):
        return features + self.norm(self.second(self.first(features).relu()))


class Net(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.stem = nn.Conv2d(1, width, 3, stride=2, padding=1)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.hidden, self.head = nn.Linear(width * 16, 64), nn.Linear(64, 10)

    def forward(self, images):
        features = self.blocks(self.stem(images).relu())
        return self.head(self.hidden(features.flatten(1)).relu())


@cache
def digits():
    """Return data sets of 700 training and 300 validation images."""
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images, labels = torch.tensor(images / 16).float().view(-1, 1, 8, 8)[order], torch.tensor(labels)[order]
    return TensorDataset(images[:700], labels[:700]), TensorDataset(images[700:1000], labels[700:1000])


@cache
def trained():
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(4):
        for images, labels in DataLoader(digits()[0], 32, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    return model.eval()


def accuracy(predict):
    images, labels = digits()[1].tensors
    with torch.no_grad():
        return float((torch.as_tensor(predict(images)).argmax(1) == labels).float().mean())


def parameters(module):
    return sum(weight.numel() for weight in module.parameters())
