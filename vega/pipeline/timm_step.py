"""A step of Vega's `TimmTrainerCallback`, which keeps its network and data in the trainer section, in our own words."""

from collections.abc import Mapping

from vega.config.findings import Findings
from vega.config.node import Node, typed
from vega.lazy import aliases

_CALLBACK = "TimmTrainerCallback"

# Each is `theirs=ours`, or one name for both.
_NETWORK = aliases("""model_name pretrained num_classes initial_checkpoint=checkpoint_path gp=global_pool drop=drop_rate
    drop_path=drop_path_rate drop_block=drop_block_rate bn_momentum bn_eps""")
_DATA = aliases("data_dir=data_path data_path input_size=image_size batch_size workers=num_workers shuffle")
_OPTIMIZER = aliases("opt lr weight_decay momentum opt_eps opt_betas")
_SCHEDULE = aliases("sched epochs decay_epochs decay_rate min_lr warmup_lr warmup_epochs")


def without_timm_callback(step: Node, findings: Findings) -> Node:
    trainer = step["trainer"]
    callbacks = trainer["callbacks"].items
    others = tuple(item for item in callbacks if item.as_text != _CALLBACK)
    if len(others) == len(callbacks):
        return step
    changed = {"callbacks": Node(others, trainer["callbacks"].origin)}
    for key, kind, names in (("optimizer", "TimmOptimizer", _OPTIMIZER), ("lr_scheduler", "TimmScheduler", _SCHEDULE)):
        if (part := typed(trainer[key])).given and not part["type"].given:
            params = _renamed(part["params"], names, findings)
            changed[key] = part.with_entries({"type": Node(kind, part.origin), "params": params})
    sections = {"trainer": trainer.without("lazy_built", "model_desc", "dataset").with_entries(changed)}
    if (network := trainer["model_desc"]).given:
        desc = _renamed(network, _NETWORK, findings).with_path("type", Node("timm.create_model", network.origin))
        sections["model"] = step["model"].with_entries({"model_desc": desc})
    if (data := trainer["dataset"]).given:
        if data["input_size"].is_list:  # channels, rows and columns
            data = data.with_entries({"input_size": data["input_size"].items[-1]})
        dataset = _renamed(data.without("type"), _DATA, findings).with_path("type", Node("Imagenet", data.origin))
        sections["dataset"] = dataset.merged(typed(step["dataset"])) if step["dataset"].given else dataset
    return step.with_entries(sections)


def _renamed(section: Node, names: Mapping[str, str], findings: Findings) -> Node:
    given = {key: child for key, child in section.entries.items() if child.value not in (None, "")}
    for key, child in given.items():
        if key not in names and child.value:
            findings.warn(child, f"is a setting of {_CALLBACK} that has no effect here")
    return Node({names[key]: child for key, child in given.items() if key in names}, section.origin)
