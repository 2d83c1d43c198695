"""Finding pretrained weights and the files that describe them: on this machine, or on the Hugging Face hub."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from vega.errors import InputError
from vega.extras import require_extra
from vega.registry.scope import running_scope
from vega.storage.layout import TaskFolder

_NAME = re.compile(r"(?:hf:(?://)?|hf[-_]hub:)?(?P<model>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?")
_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".safetensors")
_FILES = ("model.safetensors", "pytorch_model.bin")


def find_weights(source: str) -> Path:
    """`source` is a path, or `owner/name`, perhaps with `@revision`. A download is kept in the hub's own cache."""
    return _on_this_machine(source) or _download(*_name_and_revision(source), _task_has_begun())


def find_beside_weights(source: str, name: str) -> Path | None:
    """Return a file that was published with these weights, of the same revision, or None if there is none."""
    if local := _on_this_machine(source):
        # A file of another name is no part of a downloaded model, and what lies beside it may describe anything.
        return local.with_name(name) if local.name in _FILES and local.with_name(name).is_file() else None
    commit = find_weights(source).parent.name  # the hub's cache has a folder for each commit
    return _download_beside(_name_and_revision(source)[0], commit, name)


def _on_this_machine(source: str) -> Path | None:
    path = Path(source)
    return next((file for file in (path, *(path / file for file in _FILES)) if file.is_file()), None)


def _name_and_revision(source: str) -> tuple[str, str | None]:
    if (name := _NAME.fullmatch(source)) is None or Path(source).suffix.lower() in _SUFFIXES:
        raise InputError(f"there is no file {Path(source).absolute()}, and a Hugging Face name looks like owner/name")
    return name["model"], name["revision"]


def _task_has_begun() -> bool:
    scope = running_scope()
    return bool(scope and scope.task_dir and TaskFolder(scope.task_dir).database.exists())


@cache
def _download(model: str, revision: str | None, task_has_begun: bool) -> Path:
    """The hub's client checks a cached file against the revision, and takes it as it is if the hub is out of reach.

    That happens when a task begins. Its workers and resumes then take what is at hand, so that all load the same.
    """
    require_extra("hub", "a model's name on Hugging Face", "huggingface_hub")
    from huggingface_hub import errors, hf_hub_download

    for file in _FILES if task_has_begun else ():
        with suppress(errors.LocalEntryNotFoundError):
            return Path(hf_hub_download(model, file, revision=revision, local_files_only=True))
    failure: Exception | None = None
    for file in _FILES:
        try:
            return Path(hf_hub_download(model, file, revision=revision))
        except Exception as error:
            failure = failure or (None if _is_absent(error) else error)
    if failure:
        raise InputError(f"'{model}' is no file, and cannot be had from Hugging Face: {_cause(failure)}") from failure
    raise InputError(f"the Hugging Face model '{model}' has neither {' nor '.join(_FILES)}")


@cache
def _download_beside(model: str, commit: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if (cached := try_to_load_from_cache(model, name, revision=commit)) is not None:
        return Path(cached) if isinstance(cached, str) else None  # the cache also remembers what a commit lacks
    try:
        return Path(hf_hub_download(model, name, revision=commit))
    except Exception as error:
        if _is_absent(error):
            return None
        raise InputError(
            f"the {name} of '{model}' says how its images were scaled, but cannot be had from Hugging Face; "
            f"run once with a connection, or write the data set's `transforms`. {_cause(error)}"
        ) from error


def _is_absent(error: Exception) -> bool:
    """Tell whether the hub itself has answered that there is no such file."""
    from huggingface_hub import errors

    return isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
