"""Write stand-ins for your own data into a folder (by default ./data beside this file), for the other examples here.

`digits/` is a folder of images for each class, and `cancer.csv` is the Wisconsin breast cancer table (W. Wolberg,
N. Street and O. Mangasarian); both ship with scikit-learn. `clicks.txt` is made up, in the form of Criteo's log.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_breast_cancer, load_digits

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("data")

digits = load_digits()
for number, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
    (folder / "digits" / str(label)).mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 - image * 255 / 16).astype(np.uint8)).save(folder / "digits" / str(label) / f"{number}.png")

cancer = load_breast_cancer()
with (folder / "cancer.csv").open("w", newline="") as file:
    rows = ([*row, cancer.target_names[label]] for row, label in zip(cancer.data, cancer.target, strict=True))
    csv.writer(file).writerows([[*cancer.feature_names, "diagnosis"], *rows])

rng = np.random.default_rng(0)
with (folder / "clicks.txt").open("w") as file:
    for counts, kinds in zip(rng.geometric(0.1, (20_000, 13)), rng.integers(1, 200, (20_000, 26)), strict=True):
        clicked = rng.random() < 0.05 + 0.5 * (kinds[0] % 3 == 0) + 0.3 * (counts[0] > 12)
        print(int(clicked), *counts, *(f"{kind * 2654435761 % 2**32:08x}" for kind in kinds), sep="\t", file=file)
print(f"Wrote {folder}")
