"""Training throughput on Fashion-MNIST: our trainer, the tutorial loop, and hand-tuned loops.

All train the same network with the same augmentation, optimiser and batch size, in fp32 unless their name says
otherwise. Each contender runs in a fresh process, in turns, and its first epoch is a warm-up. Ours is timed from one
epoch's start to the next, so its checkpoint and report count. `--compile` adds loops under torch.compile, which needs
a C++ compiler. `auto` has a budget that it never reaches, since only then does the trainer time its choices.
"""

import argparse
import ctypes
import json
import platform
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import in_fresh_process, machine
from PIL import Image, ImageOps
from torch import nn
from torch.nn import functional

import vega
from vega.datasets.published import FashionMnist

BATCH, PADDING, MEAN, STD = 128, 2, 0.286, 0.353
NETWORKS = {
    "70k": {"widths": [16, 32, 64], "depths": [1, 2, 2]},
    "6k": {"widths": [8, 16, 32], "depths": [1, 1, 1]},
}
SGD = {"lr": 0.05, "momentum": 0.9}


def network(widths, depths):
    layers, channels = [], 1
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        layers += [nn.MaxPool2d(2)] if stage else []
        for _ in range(depth):
            layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]
            channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


class PerImage(torch.utils.data.Dataset):
    """What torchvision's RandomCrop, RandomHorizontalFlip, ToTensor and Normalize do, with less overhead."""

    def __init__(self, images, labels, padding=PADDING):
        self.images, self.labels, self.padding = images, labels, padding

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = ImageOps.expand(Image.fromarray(self.images[index, 0]), self.padding)
        left, top = random.randint(0, 2 * self.padding), random.randint(0, 2 * self.padding)
        image = image.crop((left, top, left + 28, top + 28))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.array(image))[None].float().div(255).sub(MEAN).div(STD), int(self.labels[index])


def tutorial(options, loader_workers=0):
    data = PerImage(*FashionMnist(data_path=options.data).read("train"))
    loader = torch.utils.data.DataLoader(data, BATCH, shuffle=True, num_workers=loader_workers)
    model = network(**NETWORKS[options.network]).to(options.device)
    optimizer, starts = torch.optim.SGD(model.parameters(), **SGD), []
    batches = iter(loader)
    for _ in range(options.epochs + 1):
        starts.append(time.perf_counter())
        running = 0.0
        for _, (inputs, labels) in zip(range(options.steps), batches, strict=False):
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(inputs.to(options.device)), labels.to(options.device))
            loss.backward()
            optimizer.step()
            running += loss.item()
    return [*starts, time.perf_counter()], sum(p.numel() for p in model.parameters())


def hand_tuned(options, compiled=False, bf16=False):
    """Padded and normalised once; one gather a batch does crop and flip; channels_last; fused; tuned allocator."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((-4, 0), (-1, 2**31 - 1), (-2, 2**24)):
            ctypes.CDLL(None).mallopt(option, value)
    device, read = options.device, FashionMnist(data_path=options.data).read("train")
    images, labels = (torch.from_numpy(array).to(device) for array in read)
    torch.backends.cudnn.benchmark = True
    padded = (functional.pad(images[:, 0], [PADDING] * 4) / 255 - MEAN) / STD
    windows = torch.stack([padded, padded.flip(2)]).unfold(2, 28, 1).unfold(3, 28, 1)
    model = network(**NETWORKS[options.network]).to(device, memory_format=torch.channels_last)
    forward = torch.compile(model, mode="reduce-overhead" if device == "cuda" else None) if compiled else model
    optimizer, starts = torch.optim.SGD(model.parameters(), fused=True, **SGD), []
    for _ in range(options.epochs + 1):
        starts.append(time.perf_counter())
        order = torch.randperm(len(labels), device=device)[: options.steps * BATCH].view(-1, BATCH)
        draws = [torch.randint(high, order.shape, device=device) for high in (2, 2 * PADDING + 1, 2 * PADDING + 1)]
        for rows, flip, top, left in zip(order, *draws, strict=True):
            inputs = windows[flip, rows, top, left][:, None].to(memory_format=torch.channels_last)
            with torch.autocast(device, torch.bfloat16, enabled=bf16):
                scores = forward(inputs)
            functional.cross_entropy(scores.float(), labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
        scores.sum().item()  # which waits for a GPU
    return [*starts, time.perf_counter()], sum(p.numel() for p in model.parameters())


@vega.ClassFactory.register(vega.ClassType.CALLBACK)
class EpochClock(vega.Callback):
    def before_epoch(self, epoch, logs=None):
        print(time.perf_counter())

    def after_train(self, logs=None):
        print(time.perf_counter())


def ours(options, budget=None, **keys):
    transforms = [
        {"type": "RandomCrop", "size": 28, "padding": PADDING},
        {"type": "RandomHorizontalFlip"},
        {"type": "ToTensor"},
        {"type": "Normalize", "mean": MEAN, "std": STD},
    ]
    step = {
        "pipe_step": {"type": "FullyTrainPipeStep"},
        "dataset": {
            "type": "FashionMnist",
            "data_path": options.data,
            "train": {"batch_size": BATCH, "transforms": transforms},
        },
        "model": {"model_desc": {"type": "ConvNet", **NETWORKS[options.network]}},
        "trainer": {
            "epochs": options.epochs + 1,
            "max_train_steps": options.steps,
            "with_valid": False,
            "optimizer": {"type": "SGD", "params": SGD},
            "callbacks": "EpochClock",
            **keys,
        },
    }
    general = {"device_category": "GPU" if options.device == "cuda" else "CPU", "budget": budget}
    with tempfile.TemporaryDirectory() as folder:
        result = vega.run({"general": general, "pipeline": ["train"], "train": step}, output=folder, quiet=True)
        times = Path(result.task_dir, "logs", "train_worker_1.log").read_text().split()
    return [float(moment) for moment in times], result.best.performance["parameters"]


CONTENDERS = {
    "tutorial": tutorial,
    "tutorial, 2 loader workers": partial(tutorial, loader_workers=2),
    "hand-tuned": hand_tuned,
    "hand-tuned, compiled": partial(hand_tuned, compiled=True),
    "hand-tuned, bf16": partial(hand_tuned, bf16=True),
    "hand-tuned, bf16, compiled": partial(hand_tuned, compiled=True, bf16=True),
    "vega-nas": ours,
    "vega-nas, CUDA graphs": partial(ours, cuda_graphs=True),
    "vega-nas, auto": partial(ours, budget="1h", use_amp="auto", compile="auto"),
}


def write_noise(folder, count):
    rng = np.random.default_rng(0)
    for split, size in (("train", count), ("t10k", BATCH)):
        for name, shape, values in (("images-idx3", (size, 28, 28), 256), ("labels-idx1", (size,), 10)):
            header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
            (folder / f"{split}-{name}-ubyte").write_bytes(
                header + rng.integers(values, size=shape, dtype="u1").tobytes()
            )
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="folder of the idx files; by default as the FashionMnist data set finds them")
    parser.add_argument("--noise", action="store_true", help="make up the images, which does not change the speed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--network", choices=NETWORKS, default="70k")
    parser.add_argument("--steps", type=int, default=60, help="batches in an epoch")
    parser.add_argument("--epochs", type=int, default=3, help="timed epochs in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--only", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        return print(json.dumps(CONTENDERS[options.only](options)))
    with tempfile.TemporaryDirectory() as folder:
        if options.noise:
            options.data = write_noise(Path(folder), 2 * (options.epochs + 1) * options.steps * BATCH)
        compare(options)


def compare(options):
    keys = "data", "device", "network", "steps", "epochs"
    passed = [f"--{key}={value}" for key in keys if (value := getattr(options, key))]
    rates = {name: [] for name in CONTENDERS if options.compile or "compiled" not in name}
    if options.device == "cpu":
        del rates["vega-nas, CUDA graphs"]
    sizes = set()
    for _ in range(options.rounds):
        for name, found in rates.items():
            times, parameters = in_fresh_process(__file__, f"--only={name}", *passed)
            found += list(options.steps * BATCH / np.diff(times)[1:])
            sizes.add(parameters)
    assert len(sizes) == 1, f"the contenders trained different networks: {sizes}"
    print(f"{machine()}, torch {torch.__version__}; {sizes.pop():,} parameters")
    median = {name: statistics.median(found) for name, found in rates.items()}
    for name, found in rates.items():
        spread = f"({min(found):,.0f} to {max(found):,.0f})"
        plain, auto = (median[own] / median[name] for own in ("vega-nas", "vega-nas, auto"))
        print(f"{name:28} {median[name]:7,.0f} images/s {spread:20} ours is {plain:.2f}x, and {auto:.2f}x with auto")


if __name__ == "__main__":
    main()
