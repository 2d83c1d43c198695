"""The pipeline for a click log, which may be larger than memory: search over networks, train the winner, export it."""

from pathlib import Path

from vega.presets import Draft, Request, Section
from vega.presets.metrics import chosen_metric, trainer_metrics

_TRIALS, _BATCH_SIZE = 12, 1024
_SEARCH_STEPS, _FINAL_STEPS = 150, 3000  # about so many batches train a trial, and the winner
_ROW_BYTES = 240
_BYTES_A_PARAMETER, _OTHER_BYTES = 4, 3000
_CORE_SECONDS_A_STEP = 0.056


def draft_for_click_log(request: Request, files: list[Path]) -> Draft:
    """Draft the steps for the files of a click log."""
    metric, limits = chosen_metric(request.metric, "class") or "loss", request.limits()
    batches = max(1, sum(path.stat().st_size for path in files) // _ROW_BYTES // _BATCH_SIZE)
    trainer: Section = {"optimizer": "AdamW", "lr_scheduler": "OneCycleLR"}
    trainer["epochs"] = min(max(_SEARCH_STEPS // batches, 3), 20)
    if metric != "loss":
        trainer["metric"] = trainer_metrics(metric, "auc", "log_loss")
    if metric == "balanced_accuracy":
        trainer["loss"] = "BalancedSoftmaxLoss"
    if batches > _SEARCH_STEPS:
        trainer["max_train_steps"] = _SEARCH_STEPS
    space = [
        {"key": "network.type", "type": "CATEGORY", "range": ["WideDeep", "DeepFM", "CrossNetwork"]},
        {"key": "network.embedding", "type": "ORDINAL", "range": [4, 8, 16]},
        {"key": "trainer.optimizer.params.lr", "type": "FLOAT_EXP", "range": [0.0005, 0.02]},
    ]
    search = {
        "pipe_step": {"type": "SearchPipeStep"},
        "search_algorithm": {"type": "AutoSearch", "trials": _TRIALS, "objective_keys": metric},
        "search_space": {"hyperparameters": space},
        "dataset": {"type": "Criteo", "data_path": request.data, "buckets": 10_000} | request.given_keys("group_by"),
        "trainer": trainer,
    }
    epochs = min(max(_FINAL_STEPS // batches, 1), 60)
    train = {
        "pipe_step": {"type": "FullyTrainPipeStep", "load_weights": False},
        "dataset": {"ref": "search.dataset"},
        "trainer": {"ref": "search.trainer", "epochs": epochs},
    }
    by_size = limits.size and max(limits.size - _OTHER_BYTES, 0) // _BYTES_A_PARAMETER
    most = min((each for each in (limits.parameters, by_size) if each is not None), default=None)
    return Draft(
        about="A click log.",
        general=({} if most is None else {"quota": f"parameters <= {most}"}) | {"parallel_search": True},
        steps={"search": search, "train": train, "export": {"pipe_step": {"type": "ExportPipeStep", "ship": True}}},
        comments={
            "general.quota": "the search tries only networks that are within the limits",
            "search": "chance moves the validation loss less than it moves accuracy" if metric == "loss" else "",
            "search.search_algorithm": "without `trials`, it fills the budget",
            "search.dataset.buckets": "codes for each category",
            "train": "the winner again, for longer; only this step sees the test split",
            "export": "an ONNX file, checked against the model and the limits",
        },
        core_seconds=(_TRIALS * trainer["epochs"] * min(batches, _SEARCH_STEPS) + epochs * batches)
        * _CORE_SECONDS_A_STEP,
        is_quick_to_read=False,  # that could take hours
    )
