"""The pipeline of `vega.compress`: score a user's module, then prune, distill, quantize and export it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vega.config.limits import Limits
from vega.datasets.tensors import to_device
from vega.errors import InputError, describe_with_place
from vega.networks.assembly import call, evaluating, main_tensor
from vega.pipeline.objects import Objects
from vega.presets import Section
from vega.presets.compress_result import ORIGINAL, PRUNE
from vega.registry import ClassFactory, ClassType
from vega.registry.objects import GivenObject
from vega.seeding import PrivateRandomness
from vega.trainer.batches import split_batch

_USUAL_MACS_RATIO = 0.5  # if there is no limit to meet
_EPOCHS_WITH_A_BUDGET, _EPOCHS_WITHOUT = 200, 30
_RATE, _ROWS_RATE = 1e-4, 1e-3  # a network on plain rows has few layers, and no pretraining to forget
_CHECKED_ITEMS = 512
_SINGLE_SCORE_LOSS = "BCEWithLogitsLoss"


def compression_pipeline(
    objects: Objects,
    model: object,
    data: Mapping[str, object],
    parts: Mapping[str, object],
    limits: Limits,
    has_budget: bool,
) -> Section:
    """Return the pipeline, with its objects registered. `parts` has the `loss`, `metric` and `problem`, or None."""
    if not isinstance(model, nn.Module):
        raise InputError(f"`model` must be a torch.nn.Module, and a {type(model).__name__} is not")
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError(
            "`model` is TorchScript, whose layers cannot be changed; give the module that it was made from"
        )
    name = objects.named(_unwrapped(model), (ORIGINAL, "model", "model_desc"))
    network: GivenObject = ClassFactory.get_cls(ClassType.NETWORK, name)
    network.value.requires_grad_()  # layers that were frozen must make up for the cuts too
    # The model's outputs tell the classes, so the labels are only needed to hold a validation split out.
    dataset = objects.data_section(data, {"test_portion": 0}, needs_labels="val" not in data)
    inputs, outputs, targets = _first_batch(network(), dataset["type"])
    problem, usual_loss = _problem_of(outputs, targets, parts.get("loss"))
    dataset["problem"] = parts.get("problem") or problem
    scoring = {"loss": parts.get("loss") or usual_loss, "metric": parts.get("metric"), "perfs_cmp_key": "loss"}
    # A blend of two images is a new question to the teacher. Other inputs may hold codes, which do not blend.
    blends = isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.dim() > 3
    is_on_rows = isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.dim() == 2
    tuning = {
        "epochs": _EPOCHS_WITH_A_BUDGET if has_budget else _EPOCHS_WITHOUT,
        "optimizer": {"type": "AdamW", "params": {"lr": _ROWS_RATE if is_on_rows else _RATE}},
        "lr_scheduler": {"type": "OneCycleLR", "params": {"pct_start": 0.1}},
        "distill": {"teacher": f"{{local_base_path}}/output/{ORIGINAL}", "weight": 0.9},
        "mixup": 0.4 if blends else False,
        "use_amp": "auto" if blends else False,
        "grad_clip": 1.0,
        "valid_interval": _EPOCHS_WITH_A_BUDGET,  # the last epoch is the best, and a choice would only add noise
    }
    same = {"dataset": {"ref": f"{ORIGINAL}.dataset"}, "trainer": {"ref": f"{ORIGINAL}.trainer"}}
    target = {} if limits else {"macs_ratio": _USUAL_MACS_RATIO}
    form = "auto" if limits.size or limits.latency else "int8_weights" if not limits else None
    steps = {
        ORIGINAL: {
            "pipe_step": {"type": "BenchmarkPipeStep"},
            "dataset": dataset,
            "model": {"model_desc": {"type": name}},
            "trainer": {key: value for key, value in scoring.items() if value is not None},
        },
        PRUNE: {
            "pipe_step": {"type": "SearchPipeStep"},
            "search_algorithm": {"type": "PruneEA", **target, "plans_tuning": True},
            **same,
        },
        "tune": {"pipe_step": {"type": "FullyTrainPipeStep"}, **same, "trainer": same["trainer"] | tuning},
        **({"quantize": {"pipe_step": {"type": "QuantizePipeStep", "form": form}}} if form else {}),
        "export": {"pipe_step": {"type": "ExportPipeStep", "ship": True, "max_items": _CHECKED_ITEMS}},
    }
    pipeline: Section = objects.named({"general": {"limits": limits.to_json()}, "pipeline": list(steps), **steps})
    return pipeline


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside one that is compiled or parallel."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif isinstance(inner := getattr(model, "_orig_mod", None), nn.Module):
            model = inner
        else:
            return model


def _first_batch(module: nn.Module, dataset: str) -> tuple[object, Tensor, object]:
    """Return the inputs, outputs and targets of two training items. Raises InputError with the user's own line."""
    items: Any = ClassFactory.get_cls(ClassType.DATASET, dataset).value["train"]
    if not len(items):
        raise InputError("the training data is empty")
    with PrivateRandomness(0).active():
        try:
            batch = (items.collate_fn or torch.utils.data.default_collate)([items[0], items[len(items) - 1]])
            inputs, targets = split_batch(to_device(batch, torch.device("cpu")))
        except Exception as error:
            raise InputError(f"the training data gives no batch: {describe_with_place(error)}") from error
        if targets is None:
            raise InputError(f"a batch has no `label`, `labels` or `target` among its keys, which are {list(inputs)}")
        try:
            with evaluating(module):
                return inputs, main_tensor(call(module, inputs)), targets
        except Exception as error:
            raise InputError(f"the model fails on the training data: {describe_with_place(error)}") from error


def _problem_of(outputs: Tensor, targets: object, loss: object) -> tuple[str, str | None]:
    """Return the kind of problem that a batch shows, and the loss for it if that is not the problem's usual one."""
    if not isinstance(targets, Tensor):
        raise InputError(f"a batch's target must be one tensor, and not a {type(targets).__name__}")
    name = (
        str(getattr(loss, "__name__", loss if isinstance(loss, str) else type(loss).__name__)).lower().replace("_", "")
    )
    is_binary = "bce" in name or "binarycrossentropy" in name
    if outputs.numel() == targets.numel():  # a score for each value of the target
        if is_binary or (loss is None and not targets.is_floating_point()):
            return ("Classification", _SINGLE_SCORE_LOSS) if outputs.numel() == len(outputs) else ("MultiLabel", None)
        if loss is None and set(targets.unique().tolist()) <= {0, 1}:
            raise InputError("targets of 0.0 and 1.0 may be labels or quantities; say which, with `loss` or `problem`")
        return "Classification" if "crossentropy" in name else "Regression", None
    return "Segmentation" if outputs.dim() == 4 and targets.dim() == 3 else "Classification", None
