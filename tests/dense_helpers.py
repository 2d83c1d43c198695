"""Made-up data for segmentation, detection and super-resolution."""

import runpy
from pathlib import Path

import numpy as np
from helpers import ROOT
from PIL import Image

EXAMPLE = ROOT / "examples/dense"


def write_shapes(folder="data", count=12, seed=0):
    """Write the example's images, which have both masks and YOLO labels."""
    runpy.run_path(EXAMPLE / "make_data.py")["make"](Path(folder), count, seed)


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def noise(seed, rows=20, columns=30):
    return np.random.default_rng(seed).integers(0, 256, (rows, columns, 3), np.uint8)


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
