"""A data set: any torch Dataset. `mode` is train, val or test; without that argument it is split for you."""

import random

import torch
from PIL import Image, ImageDraw

from vega import ClassFactory, ClassType


@ClassFactory.register(ClassType.DATASET)
class Shapes(torch.utils.data.Dataset):
    classes = ("horizontal bar", "vertical bar", "box")

    def __init__(self, mode: str, size: int = 16):
        self.size = size
        self.targets = [index % 3 for index in range(300 if mode == "train" else 60)]
        self.corners = [(random.randrange(size - 5), random.randrange(size - 5)) for _ in self.targets]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        (left, top), label = self.corners[index], self.targets[index]
        width, height = [(5, 0), (0, 5), (4, 4)][label]
        image = Image.new("L", (self.size, self.size))
        ImageDraw.Draw(image).rectangle((left, top, left + width, top + height), fill=255)
        return image, label
