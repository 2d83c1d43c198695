"""Drafting the pipeline that `vega init` writes for a folder of images."""

import statistics
from pathlib import Path

from vega.datasets.images.decoding import describe_image
from vega.datasets.images.listing import list_images, split_folder
from vega.presets import Draft, Setting

_LARGEST_SIDE = 64


def draft_for_images(data: Path) -> Draft:
    """Draft a search over small convolutional networks, at the images' median size but at most 64 pixels."""
    listing = list_images(split_folder(data, "train") or data)
    seen = [describe_image(listing.folder / name) for name in listing.names[:: len(listing.names) // 50 + 1]]
    side = max(4, min(int(statistics.median(min(rows, columns) for rows, columns, _ in seen)), _LARGEST_SIDE))
    transforms = [
        {"type": "Resize", "size": [side, side]},
        {"type": "RandomCrop", "padding": side // 16},
        {"type": "Normalize", "mean": 0.5, "std": 0.25},
    ]
    return Draft(
        about=f"{len(listing.names):,} images in {len(listing.classes)} classes, used at {side} x {side} pixels.",
        dataset=[
            Setting("type", "ClassificationDataset"),
            Setting("data_path", data),
            Setting("channels", 1 if all(grey for *_, grey in seen) else 3),
            Setting("transforms", transforms, "add RandomHorizontalFlip if mirror images are alike"),
        ],
        network=f"{{type: ConvNet, stages: {min(max(side.bit_length() - 2, 2), 4)}}}",
        space=[
            "{key: network.widths, type: INT_EXP, range: [8, 32]}",
            "{key: network.depths, type: INT, range: [1, 2]}",
        ],
        items=len(listing.names),
        batch_size=32,
        when_small="refit",
    )
