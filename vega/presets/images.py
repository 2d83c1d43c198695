"""The pipeline for images: search inside pretrained networks, train the winner, refit it on all images, export it."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from vega.datasets.images.listing import Listing, list_images, refuse_lone_images, split_folder, with_groups
from vega.datasets.images.survey import Survey
from vega.errors import InputError
from vega.presets import Draft, Request, Section
from vega.presets.metrics import chosen_metric, trainer_metrics

# The recipe.
_BATCH_SIZE = 32
_RATE, _WEIGHT_DECAY = 2e-3, 0.05
_TRAINER: Section = {"lr_scheduler": {"type": "OneCycleLR", "params": {"pct_start": 0.15}}, "average_weights": True}
_TRAIN_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 6000, 10, 100
_IMAGES_TO_PROLONG, _MOST_EPOCHS_OF_A_BUDGET = 400, 300
# As parts of those of `train`. The refit's steps follow the part of the images that are new to it.
_REFIT_STEPS_A_NEW_PART, _FEWEST_REFIT_STEPS, _REFIT_RATE = 0.6, 1 / 16, 1 / 8
# On few images or in few epochs, label smoothing spoils pretrained features.
_SMOOTHING, _IMAGES_TO_SMOOTH, _EPOCHS_TO_SMOOTH = 0.1, 400, 25
_LONG_EPOCH = 64  # steps
_VAL_PORTION, _TEST_PORTION, _MOST_HELD_OUT = 0.2, 0.1, 2000
_CORE_SECONDS_AN_IMAGE = 0.004  # that `train` sees, with the search's time included

_USUAL_METRICS = {"class": ("balanced_accuracy", "accuracy"), "quantity": ("mse", "r2score"), "labels": ("mean_ap",)}


def draft_for_folders(request: Request) -> Draft:
    """Draft the steps for a folder of images for each class, which may lie below `train`, `val` and `test`."""
    if (request.problem or "classification").lower() != "classification":
        raise InputError(f"--problem: class folders give one class for each image; {request.problem} needs a table")
    train = split_folder(request.data, "train")
    own_splits = {split for split in ("val", "test") if train and split_folder(request.data, split)}
    dataset = {"type": "ClassificationDataset", "data_path": request.data}
    listing = list_images(train or request.data)
    if request.group:
        listing = with_groups(listing, request.group, is_cut=True)
    return draft_for_images(request, listing, dataset, "class", own_splits)


def draft_for_images(request: Request, listing: Listing, dataset: Section, target: str, own_splits: set[str]) -> Draft:
    """Draft the steps for the training images in `listing`. `target` is a value of `ProblemType.target`.

    `dataset` says where the images are, and `own_splits` which of `val` and `test` the data brings along.
    """
    metric = chosen_metric(request.metric, target) or _USUAL_METRICS[target][0]
    if target == "class":
        refuse_lone_images(listing)
    count = len(listing.names)
    is_gray = Survey(count, lambda row: Path(listing.folder, listing.names[row])).is_gray
    dataset = dataset | {"channels": 1 if is_gray else 3, "batch_size": _BATCH_SIZE}
    given = request.given_keys("group")
    own_splits = own_splits | given.keys() & {"val", "test"}

    test_portion = 0.0 if "test" in own_splits else held_out(_TEST_PORTION, count)
    val_portion = 0.0
    if "val" not in own_splits and "folds" not in given:
        val_portion = held_out(_VAL_PORTION, count * (1 - test_portion))
        if target == "class":
            val_portion = max(val_portion, _portion_with_every_class(Counter(listing.labels), test_portion))
        dataset["train_portion"] = round(1 - val_portion, 6)
    if test_portion:
        dataset["test_portion"] = test_portion

    # With a carved test split, `train` has the validation images too, and `refit` adds the test images.
    trained_on = count * (1 - (test_portion or val_portion))
    batches = max(1, int(trained_on / _BATCH_SIZE))
    epochs = usual_epochs = min(max(_TRAIN_STEPS // batches, _FEWEST_EPOCHS), _MOST_EPOCHS)
    affordable = request.core_seconds / (trained_on * _CORE_SECONDS_AN_IMAGE)
    if trained_on >= _IMAGES_TO_PROLONG and usual_epochs < affordable < math.inf:  # time that was given is used
        epochs = min(int(affordable), _MOST_EPOCHS_OF_A_BUDGET)
    train: Section = {"refit": True} if test_portion else {"valid_interval": 0}
    refit: Section = {
        **refit_length(epochs, batches, trained_on / count),
        "optimizer": {"params": {"lr": _RATE * _REFIT_RATE}},
        "refit": "all" if test_portion else True,
    }
    is_long = trained_on >= _IMAGES_TO_SMOOTH and min(epochs, affordable) >= _EPOCHS_TO_SMOOTH
    if is_long and target == "class" and metric not in ("loss", "log_loss"):  # which smoothing would distort
        for trainer in (train, refit):
            trainer["loss"] = {"params": {"label_smoothing": _SMOOTHING}}
    steps = {
        "search": {
            "pipe_step": {"type": "SearchPipeStep"},
            "search_algorithm": {"type": "SubnetworkSearch", "objective_keys": metric},
            "dataset": dataset | given,
            "trainer": _trainer(metric, target),
        },
        "train": training_step({"epochs": epochs, **train}),
        "refit": training_step(refit | ({"calibrate": True} if target != "quantity" else {})),
    }
    if request.max_size is not None or request.max_latency is not None:
        steps["quantize"] = {"pipe_step": {"type": "QuantizePipeStep"}}
    return Draft(
        about=_describe(listing, target, dataset),
        steps=steps | {"export": {"pipe_step": {"type": "ExportPipeStep", "end_to_end": True}}},
        comments=_comments(is_test_carved=bool(test_portion)),
        core_seconds=usual_epochs * trained_on * _CORE_SECONDS_AN_IMAGE,
    )


def _trainer(metric: str, target: str) -> Section:
    trainer: Section = {"optimizer": {"type": "AdamW", "params": {"lr": _RATE, "weight_decay": _WEIGHT_DECAY}}}
    if target == "class":
        trainer["loss"] = {"type": "BalancedSoftmaxLoss" if metric == "balanced_accuracy" else "CrossEntropyLoss"}
    if target != "quantity":  # bf16 has under three digits, which would limit a predicted number
        trainer["use_amp"] = "auto"
    usual = _USUAL_METRICS[target]
    if metric == "loss":
        usual = usual[::-1] if target == "class" else usual
        trainer["perfs_cmp_key"] = "loss"
    return trainer | {"metric": trainer_metrics(metric, *usual)} | _TRAINER


def training_step(trainer: Section) -> Section:
    """Return a step that trains the search's model further, with these changes to the search's trainer."""
    return {
        "pipe_step": {"type": "FullyTrainPipeStep"},
        "dataset": {"ref": "search.dataset"},
        "trainer": {"ref": "search.trainer", **trainer},
    }


def refit_length(epochs: int, batches: int, portion: float, long_epoch: int = _LONG_EPOCH) -> Section:
    """Return the length of `refit`, given that of `train` and the portion of the images that `train` has.

    A budget gives each training one epoch, and divides the rest in proportion to their lengths. Where only a few
    epochs fit, `refit` thus keeps to its part only if its epochs are as much shorter as it is itself.
    """
    part = max(_REFIT_STEPS_A_NEW_PART * (1 - portion), _FEWEST_REFIT_STEPS)
    if batches >= long_epoch:
        return {"epochs": epochs, "max_train_steps": round(batches * part)}
    return {"epochs": max(1, round(epochs * portion * part))}


def held_out(portion: float, count: float, most: int = _MOST_HELD_OUT) -> float:
    """Return the portion of `count` items to hold out, which is less than `portion` if that would be over `most`."""
    return float(f"{min(portion, most / count):.2g}")


def _portion_with_every_class(sizes: Mapping[int, int], test_portion: float) -> float:
    """Return a portion that the stratified cut needs to take an image of even the smallest class.

    That cut takes a class's first image at half an image's share of the class, and from other classes in proportion.
    """
    left = [max(2, size - math.ceil(size * test_portion)) for size in sizes.values()]
    smallest = min(left)
    taken = sum(math.floor(size / smallest / 2 + 0.5) for size in left)
    return min(math.ceil(taken / sum(left) * 1000) / 1000, 0.5)


def _describe(listing: Listing, target: str, dataset: Section) -> str:
    images = f"{len(listing.names):,} images"
    if target == "quantity":
        return f"{images}, to predict the number {dataset['target']!a}."
    count = len(listing.classes)
    return f"{images} in {count:,} classes." if target == "class" else f"{images} with {count:,} labels."


def _comments(is_test_carved: bool) -> dict[str, str]:
    return {
        "search": "chooses the pretrained network, the part of it to keep, the image size and the augmentation",
        "search.dataset.train_portion": "the rest validates the search",
        "search.dataset.test_portion": "set aside first, for the test figure; --test names a test set instead",
        "train": "goes on from the winner's weights; the budget may shorten it",
        "train.trainer.valid_interval": "keeps the last epoch, since so few images would pick a best one by chance",
        "refit": (
            "a short continuation on all the images, so the test figure is that of `train`"
            if is_test_carved
            else "a short continuation on the validation images too"
        ),
        "quantize": "int8, to meet the limits",
        "export": "one ONNX file from raw pixels to answers",
    }
