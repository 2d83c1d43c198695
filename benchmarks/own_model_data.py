"""What a user of `vega.compress` has beforehand: loaders of flowers, and a network that is fine-tuned on them."""

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

SIDE, BATCH, EPOCHS = 128, 32, 10
MODELS = {  # each with its name in timm, its further arguments there, and the peak rate of its fine-tuning
    "resnet18": ("resnet18.a1_in1k", {}, 1e-3),
    "mobilenetv2": ("mobilenetv2_100.ra_in1k", {}, 1e-3),
    "vit_tiny": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", {"img_size": SIDE}, 1e-4),
}
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Squares(Dataset):
    """The middle squares of some image files, in training with shifts and flips."""

    def __init__(self, files, classes, augments=False):
        squares = [ImageOps.fit(Image.open(path).convert("RGB"), (SIDE, SIDE), Image.BILINEAR) for path in files]
        self.images, self.augments = torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2), augments
        self.targets = [classes.index(path.parent.name) for path in files]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        image = self.images[index]
        if self.augments:
            top, left = torch.randint(0, 17, (2,)).tolist()
            image = functional.pad(image, [8] * 4, "reflect")[:, top : top + SIDE, left : left + SIDE]
            image = image.flip(2) if torch.rand(()) < 0.5 else image
        return (image / 255 - MEAN) / STD, self.targets[index]


def loaders(task):
    """Return loaders for training, validation and the test. Every fifth training image validates."""
    files, test = sorted(task.glob("train/*/*")), sorted(task.glob("test/*/*"))
    classes = sorted({path.parent.name for path in files})
    train = Squares([path for number, path in enumerate(files) if number % 5], classes, augments=True)
    held_out = (DataLoader(Squares(part, classes), BATCH) for part in (files[::5], test))
    return DataLoader(train, BATCH, shuffle=True, drop_last=True), *held_out


def fine_tuned(name, train, kept=None):
    """Return a fine-tuned network. With `kept`, a folder, each is trained only once."""
    timms_name, arguments, rate = MODELS[name]
    torch.manual_seed(0)
    model = timm.create_model(timms_name, pretrained=True, num_classes=max(train.dataset.targets) + 1, **arguments)
    model.get_classifier().reset_parameters()  # timm's own start is far too large for so few classes
    if kept and (file := kept / f"{name}.pth").exists():
        model.load_state_dict(torch.load(file))
        return model.eval()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=EPOCHS * len(train))
    for _ in range(EPOCHS):
        for images, labels in train:
            step(model, optimizer, images, labels)
            cycle.step()
    if kept:
        kept.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), file)
    return model.eval()


def step(model, optimizer, images, labels):
    """Take one step of training, as fast as this processor allows."""
    with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
        scores = model.train()(images.contiguous(memory_format=torch.channels_last))
    functional.cross_entropy(scores.float(), labels, label_smoothing=0.1).backward()
    optimizer.step()
    optimizer.zero_grad()
