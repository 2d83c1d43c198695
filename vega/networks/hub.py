"""Finding pretrained weights: a file, or a model on the Hugging Face hub."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from vega.errors import InputError
from vega.extras import require_extra

_NAME = re.compile(r"(?:hf:(?://)?)?(?P<model>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?")
_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".safetensors")
_FILES = ("model.safetensors", "pytorch_model.bin")


def find_weights(source: str) -> Path:
    """`source` is a path, or `owner/name`, perhaps with `@revision`. A download is kept in the hub's own cache."""
    path, name = Path(source), _NAME.fullmatch(source)
    found = next((file for file in (path, *(path / file for file in _FILES)) if file.is_file()), None)
    if found is None and (name is None or path.suffix.lower() in _SUFFIXES):
        raise InputError(f"there is no file {path.absolute()}, and a Hugging Face name looks like owner/name")
    return found or _download(*(name.groups() if name else ()))


@cache
def _download(model: str, revision: str | None) -> Path:
    require_extra("hub", "a model's name on Hugging Face", "huggingface_hub")
    from huggingface_hub import errors, hf_hub_download

    # What is at hand is used as it is, so that all of a task's workers and resumes load the same weights.
    for file in _FILES:
        with suppress(errors.LocalEntryNotFoundError):
            return Path(hf_hub_download(model, file, revision=revision, local_files_only=True))
    for file in _FILES:
        try:
            return Path(hf_hub_download(model, file, revision=revision))
        except Exception as error:
            if isinstance(error, errors.LocalEntryNotFoundError) or not isinstance(error, errors.EntryNotFoundError):
                cause = " ".join(str(error).split())[:300]
                raise InputError(f"'{model}' is no file, and cannot be had from Hugging Face: {cause}") from error
    raise InputError(f"the Hugging Face model '{model}' has neither {' nor '.join(_FILES)}")
