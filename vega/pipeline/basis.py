"""What a step's work rests on, and how that differs between the stored task and today's file."""

from collections.abc import Iterator, Mapping
from typing import Any

from vega.config.findings import Findings
from vega.config.scalars import parse_scalar
from vega.pipeline.check import CheckedStep
from vega.pipeline.code_digest import code_digest
from vega.registry.factory import user_entries
from vega.registry.kinds import kind_label
from vega.steps.backend import engines_of
from vega.trainer.plan import SCRIPT_DIGEST

Basis = dict[str, Any]

_TRIAL_COUNTS = (
    ("search_algorithm", "trials"),
    ("search_algorithm", "policy", "num_sample"),
    ("search_algorithm", "num_samples"),
)
_MISPLACED = ("pretrained_model_file", "model_desc_file")  # which the first release ignored under `trainer`
# These change no result. Where data and files are does not matter either, since their content is compared.
_FREE_KEYS = {
    "trainer": {"timeout", "distributed.timeout", "script", "keep_checkpoint_max", *_MISPLACED},
    "model": {"pretrained", "pretrained_model_file", "model_desc_file"},
    "search_algorithm": {"warm_start.task"},
    "pipe_step": {"models_folder", "hps_folder"},
}
_FREE_DATA_KEYS = {"num_workers", "pin_memory", "download", "data_path", "cached"}  # of any split
# The first release stored tasks with these keys, and ignored them. They are refused, so they must be free to go.
_ONCE_IGNORED = {
    "adaptive_muti_loss",
    "use_unsupervised_pretrain",
    "is_detection_trainer",
    "is_gan_trainer",
    "is_fusion",
}


def basis_of(step: CheckedStep) -> Basis:
    written = [step.written, *(c.desc for c in step.outlook.candidates if c.desc)]
    words = {node.value.lower() for tree in written for node in tree.walk() if isinstance(node.value, str)}
    used = {
        f"{kind_label(kind)} {name}": part for (kind, name), part in user_entries()[0].items() if name.lower() in words
    }
    data = dict(step.outlook.digests)
    script = {SCRIPT_DIGEST: data.pop(SCRIPT_DIGEST)} if SCRIPT_DIGEST in data else {}
    return {
        "config": step.written.plain(),
        "engines": engines_of(step.section),
        "quota": step.outlook.quota,
        "limits": step.outlook.limits,
        "data": data,
        "code": {name: code_digest(component) for name, component in used.items()} | script,
    }


def trial_counts(basis: Basis) -> list[Any]:
    """Return the settings that say how long a search goes on, which may change."""
    return [basis["limits"], *(_get(basis["config"], path) for path in _TRIAL_COUNTS)]


def report_changes(step: CheckedStep, before: Basis, now: Basis, findings: Findings, accept_code: bool) -> None:
    """Report each change that would make the step's further work differ from what it has done."""
    advice = f"Undo that, or run the step afresh with --from-step {step.name}"
    errors = findings.error_count
    for path, old, new in _differences(before["config"], now["config"], ()):
        free = _is_free(path, knows_data=bool(now["data"])) and "{local_base_path}" not in f"{old}{new}"
        if not free and path not in _TRIAL_COUNTS and not _keeps_what_ran(path, old, new):
            node = step.written
            for key in path:
                node = node[key]
            findings.error(node, f"was {_show(old)} when step '{step.name}' ran, and is now {_show(new)}. {advice}")
    if findings.error_count == errors and before["engines"] != now["engines"]:
        findings.error(step.written, f"general.backend has changed since the step ran. {advice}")
    if before["quota"] != now["quota"]:
        findings.error(
            step.written,
            f"general.quota was {_show(before['quota'])} when it ran, and is now {_show(now['quota'])}. {advice}",
        )
    if findings.error_count == errors:  # other settings explain other data
        for name in sorted(before["data"].keys() | now["data"].keys()):
            if before["data"].get(name) != now["data"].get(name):
                findings.error(step.written, f"its {name} has changed since the step ran. {advice}")
    for name, digest in now["code"].items():
        if not accept_code and digest and before["code"].get(name, digest) not in (digest, None):
            fix = "; if the results so far still hold, as after a bug fix, add --accept-code-changes"
            findings.error(step.written, f"the code of the {name} has changed since the step ran. {advice}{fix}")


def _keeps_what_ran(path: tuple[str, ...], old: Any, new: Any) -> bool:
    """Tell whether an edit is one that a task of the first release needs, in order to go on as it began."""
    return (new is None and path[-1] in _ONCE_IGNORED) or (old is None and path[-1] == "latency_device")


def _is_free(path: tuple[str, ...], knows_data: bool) -> bool:
    section, *keys = path if path[0] in (*_FREE_KEYS, "dataset") else path[1:] or path  # a task's are one level down
    if section == "dataset":
        return knows_data and path[-1] in _FREE_DATA_KEYS
    return ".".join(keys) in _FREE_KEYS.get(section, ())


def _differences(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    if isinstance(old or {}, Mapping) and isinstance(new or {}, Mapping) and (old or new) and 0 not in (old, new):
        for key in {**(old or {}), **(new or {})}:
            yield from _differences((old or {}).get(key), (new or {}).get(key), (*path, key))
    elif _canonical(old, path[-1]) != _canonical(new, path[-1]):
        yield path, old, new


def _canonical(value: Any, key: str) -> Any:
    """Make spellings of one setting equal: quoted or not, a type's name in any case, keys in any order."""
    if isinstance(value, Mapping):
        return {name: _canonical(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item, key) for item in value]
    if isinstance(value, str):
        value = value.lower() if key == "type" else parse_scalar(value)
    return "nan" if value != value else value


def _get(tree: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree


def _show(value: Any) -> str:
    return "not set" if value is None else f"{value!r:.100}"
