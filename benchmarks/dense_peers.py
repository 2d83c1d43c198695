"""The peers of `arena_dense.py`: well-known small models, each trained as a practitioner would until its time is up.

All get random crops and flips, channels_last, and AdamW with one cycle that spans the time.
"""

import random
import time

import numpy as np
import torch
from dense_data import boxes_of, images_of, mask_of, pixels, reduced
from PIL import Image
from torch import nn
from torch.nn import functional

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
SCALE, CENTER_STRIDE, CENTER_SIZE = 2, 4, (320, 256)


def unit(incoming, channels, kernel=3):
    conv = nn.Conv2d(incoming, channels, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def enlarged(maps, like):
    return functional.interpolate(maps, like.shape[2:], mode="bilinear")


def mobilenet(**options):
    import timm

    return timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True, features_only=True, **options)


class LrAspp(nn.Module):
    """Howard and others, 2019, on a pretrained MobileNetV3-Large whose last stage is dilated."""

    def __init__(self, classes):
        super().__init__()
        self.encoder = mobilenet(output_stride=16, out_indices=(2, 4))
        self.features = unit(960, 128, 1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(960, 128, 1, bias=False), nn.Sigmoid())
        self.fine, self.coarse = nn.Conv2d(40, classes, 1), nn.Conv2d(128, classes, 1)

    def forward(self, images):
        fine, coarse = self.encoder(images)
        return enlarged(
            self.fine(fine) + self.coarse(enlarged(self.features(coarse) * self.gate(coarse), fine)), images
        )


class UNet(nn.Module):
    """Ronneberger and others, 2015, with batch norms and a quarter of the width."""

    def __init__(self, classes, widths=(16, 32, 64, 128, 256)):
        super().__init__()
        pairs = list(zip((3, *widths), widths, strict=False))
        self.down = nn.ModuleList(nn.Sequential(unit(before, own), unit(own, own)) for before, own in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, own, 2, 2) for own, wide in pairs[:0:-1])
        self.merge = nn.ModuleList(nn.Sequential(unit(wide, own), unit(own, own)) for own, wide in pairs[:0:-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, images):
        levels = [self.down[0](images)]
        for block in self.down[1:]:
            levels.append(block(functional.max_pool2d(levels[-1], 2)))
        maps = levels.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            maps = merge(torch.cat([up(maps), levels.pop()], 1))
        return self.head(maps)


class CenterNet(nn.Module):
    """Zhou and others, 2019, on a pretrained MobileNetV3-Large with a feature pyramid."""

    def __init__(self, classes, width=48):
        super().__init__()
        self.encoder = mobilenet(out_indices=(1, 2, 3, 4))
        self.laterals = nn.ModuleList(unit(channels, width, 1) for channels in self.encoder.feature_info.channels())
        self.head = nn.Sequential(unit(width, width), nn.Conv2d(width, 4 + classes, 1))
        nn.init.constant_(self.head[1].bias[4:], -2.19)

    def forward(self, images):
        *finer, maps = (lateral(level) for lateral, level in zip(self.laterals, self.encoder(images), strict=True))
        for level in reversed(finer):
            maps = level + enlarged(maps, level)
        return self.head(maps)


def fsrcnn():
    """Dong and others, 2016, in color."""
    convs = [nn.Conv2d(3, 56, 5, padding=2), nn.Conv2d(56, 12, 1), *(nn.Conv2d(12, 12, 3, padding=1) for _ in range(4))]
    layers = [layer for conv in (*convs, nn.Conv2d(12, 56, 1)) for layer in (conv, nn.PReLU(conv.out_channels))]
    for conv in layers[::2]:
        nn.init.kaiming_normal_(conv.weight)
    nn.init.normal_((last := nn.ConvTranspose2d(56, 3, 9, SCALE, 4, SCALE - 1)).weight, std=0.001)
    return nn.Sequential(*layers, last)


def batch_of(images, is_normalized=True):
    batch = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255
    return (batch - MEAN) / STD if is_normalized else batch


def fit(network, next_loss, rate, deadline):
    network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=10_001, pct_start=0.1)
    start = time.monotonic()
    while (done := (time.monotonic() - start) / (deadline - start)) < 1:
        next_loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        while cycle.last_epoch < int(done * 10_000):
            cycle.step()
    network.eval().requires_grad_(False)


def train_segmenter(kind, part, ignored, deadline, side=160):
    pairs = [(Image.fromarray(pixels(path)), Image.fromarray(mask_of(path))) for path in images_of(part)]
    values = np.setdiff1d(np.concatenate([np.unique(mask) for _, mask in pairs]), [] if ignored is None else [ignored])
    classes = np.full(256, -100)
    classes[values] = range(len(values))
    network = kind(len(values))

    def crop():
        image, mask = random.choice(pairs)
        length = min(side / random.uniform(0.75, 1.5), *image.size)
        left, top = (random.uniform(0, own - length) for own in image.size)
        box, step = (left, top, left + length, top + length), random.choice([1, -1])
        both = image.resize((side, side), Image.BILINEAR, box), mask.resize((side, side), Image.NEAREST, box)
        return [np.array(each)[:, ::step] for each in both]

    def next_loss():
        images, masks = zip(*(crop() for _ in range(8)), strict=True)
        return functional.cross_entropy(
            network(batch_of(images)).contiguous(), torch.from_numpy(classes[np.stack(masks)])
        )

    def answer(image):
        padded = np.pad(image, [(0, -len(image) % 16), (0, -image.shape[1] % 16), (0, 0)], "edge")
        return values[network(batch_of([padded]))[0].argmax(0)[: len(image), : image.shape[1]]]

    fit(network, next_loss, 3e-3, deadline)
    return network, answer


def train_centernet(part, deadline):
    items = [(Image.fromarray(pixels(path)), boxes_of(path)) for path in images_of(part)]
    names = sorted({name for _, boxes in items for name, *_ in boxes})
    network, grid = CenterNet(len(names)), np.array(CENTER_SIZE) // CENTER_STRIDE
    xs, ys = np.meshgrid(*map(np.arange, grid))

    def crop():
        """Return an image, and its maps of size and offset and of each class's heat."""
        image, boxes = random.choice(items)
        size = np.array(image.size) * random.uniform(0.7, 1)
        corner, is_flipped = np.random.rand(2) * (image.size - size), random.random() < 0.5
        image = np.array(image.resize(CENTER_SIZE, Image.BILINEAR, (*corner, *(corner + size))))
        maps = np.zeros((4 + len(names), *xs.shape), np.float32)
        for name, *box in boxes:
            first, last = ((np.reshape(box, (2, 2)) - corner) / size).clip(0, 1) * grid
            if (sides := last - first).min() >= 1:
                x, y = (first + last) / 2
                x = grid[0] - x if is_flipped else x
                heat = np.exp(-18 * (((xs - int(x)) / sides[0]) ** 2 + ((ys - int(y)) / sides[1]) ** 2))
                np.maximum(maps[4 + names.index(name)], heat, out=maps[4 + names.index(name)])
                maps[:4, int(y), int(x)] = *np.log(sides), x % 1, y % 1
        return image[:, ::-1] if is_flipped else image, maps

    def next_loss():
        images, maps = zip(*(crop() for _ in range(8)), strict=True)
        outputs, maps = network(batch_of(images)), torch.from_numpy(np.stack(maps))
        heat, is_peak, found = maps[:, 4:], maps[:, 4:] == 1, outputs[:, 4:].sigmoid().clamp(1e-4, 1 - 1e-4)
        focal = torch.where(is_peak, (1 - found) ** 2 * found.log(), (1 - heat) ** 4 * found**2 * (1 - found).log())
        boxes = (outputs[:, :4] - maps[:, :4]).abs().sum(1) * is_peak.any(1)
        return (boxes.sum() - focal.sum()) / is_peak.sum().clamp_min(1)

    def answer(image):
        outputs = network(batch_of([np.array(Image.fromarray(image).resize(CENTER_SIZE, Image.BILINEAR))]))[0]
        heat, found = outputs[4:].sigmoid(), []
        for number, y, x in ((heat == functional.max_pool2d(heat, 3, 1, 1)) & (heat > 0.02)).nonzero().tolist():
            half, middle = outputs[:2, y, x].exp().numpy() / 2, outputs[2:4, y, x].numpy() + np.array([x, y])
            box = np.stack([middle - half, middle + half]) / grid * image.shape[1::-1]
            found.append((names[number], float(heat[number, y, x]), *box.ravel().tolist()))
        return found

    fit(network, next_loss, 3e-3, deadline)
    return network, answer


def train_fsrcnn(part, deadline, side=32):
    pairs, network = [reduced(pixels(path), SCALE) for path in images_of(part)], fsrcnn()
    areas = [small.size for small, _ in pairs]

    def crop(small, large):
        top, left = (random.randint(0, own - side) for own in small.shape[:2])
        turns, step = random.randrange(4), random.choice([1, -1])
        parts = (
            own[top * k : (top + side) * k, left * k : (left + side) * k] for own, k in ((small, 1), (large, SCALE))
        )
        return [np.rot90(own, turns)[:, ::step] for own in parts]

    def next_loss():
        small, large = zip(*(crop(*pair) for pair in random.choices(pairs, areas, k=16)), strict=True)
        return functional.l1_loss(network(batch_of(small, False)), batch_of(large, False))

    def answer(image):
        return (network(batch_of([image], False))[0] * 255).round().clamp(0, 255).permute(1, 2, 0).numpy()

    fit(network, next_loss, 3e-3, deadline)
    return network, answer


def train(name, part, about, seed, deadline):
    """Return a trained network, and a function that gives its answer for an image."""
    for seed_one in (random.seed, np.random.seed, torch.manual_seed):
        seed_one(seed)
    if name in ("lraspp", "unet"):
        return train_segmenter(LrAspp if name == "lraspp" else UNet, part, about.get("ignore"), deadline)
    return train_centernet(part, deadline) if name == "centernet" else train_fsrcnn(part, deadline)
