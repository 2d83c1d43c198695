"""Draw disks and squares on noise, with a mask and a YOLO label file for each image, in the folder `data`."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ["disk", "square"]


def make(folder, count=60, seed=0):
    rng = np.random.default_rng(seed)
    for part in ("images", "masks", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    (folder / "classes.txt").write_text("\n".join(CLASSES))
    for number in range(count):
        width, height = rng.integers(56, 65, 2).tolist()
        ground = Image.fromarray(rng.integers(40, 110, (4, 4, 3), np.uint8)).resize((width, height))
        mask, lines = Image.new("L", ground.size), []
        for half in range(rng.integers(3)):  # one in each half, or none at all
            kind, side = int(rng.integers(2)), int(rng.integers(14, 26))
            left, top = half * 28 + int(rng.integers(28 - side)), int(rng.integers(height - side))
            color = tuple((rng.integers(0, 50, 3) + [(200, 60, 60), (60, 120, 200)][kind]).tolist())
            for picture, fill in ((ground, color), (mask, kind + 1)):
                draw = ImageDraw.Draw(picture)
                (draw.rectangle if kind else draw.ellipse)([left, top, left + side - 1, top + side - 1], fill)
            box = np.array([left + side / 2, top + side / 2, side, side]) / [width, height, width, height]
            lines.append(f"{kind} {' '.join(f'{value:.6f}' for value in box)}\n")
        ground.save(folder / f"images/{number}.png")
        mask.save(folder / f"masks/{number}.png")
        (folder / f"labels/{number}.txt").write_text("".join(lines))


if __name__ == "__main__":
    make(Path(__file__).with_name("data"))
