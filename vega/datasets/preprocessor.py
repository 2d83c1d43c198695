"""`Preprocessor`, which turns raw data into a model's inputs, and how one is stored and restored. Needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from pydantic import TypeAdapter, ValidationError

from vega.errors import InputError
from vega.registry import ClassFactory, ClassType

if TYPE_CHECKING:
    import polars as pl
    from numpy.typing import ArrayLike

RawInput: TypeAlias = "Path | pl.DataFrame"
StoredPreprocessing = Mapping[str, Any]  # the JSON that a model keeps under `fitted_to.preprocessing`


class Preprocessor(ABC):
    """Turns raw data, such as files, into a model's inputs, by what was learned from the training data.

    Write a subclass as a dataclass of what was learned, and register it as `ClassType.PREPROCESSOR`. A dataset keeps
    an instance in its attribute `preprocessor`. That is stored with the model, and `vega predict` reads files with it.
    """

    kind: ClassVar[str]
    """The name under which it is registered and stored. By default it is the name of the class."""
    placeholder: ClassVar[str] = "INPUTS"
    """What stands for its input in the `vega predict` command that a run suggests."""
    suffixes: ClassVar[tuple[str, ...]] = ()
    """If each item is a file of its own, as an image is, the suffixes of such files in lower case.

    Folders are then searched for them, several threads call `read`, and each prediction is named after its file.
    """
    needs_transforms: ClassVar[bool] = False
    """Whether a model whose stored list of transforms has been lost must be refused."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.kind = vars(cls).get("kind", cls.__name__)

    @abstractmethod
    def read(self, source: RawInput) -> Iterator["ArrayLike"]:
        """Yield the items of a file or frame in batches, as the dataset gives them before any transforms.

        Raise InputError for a source that cannot be used.
        """

    def to_json(self) -> dict[str, Any]:
        """Return what was learned as plain data. By default that is the fields of the dataclass."""
        return dict(TypeAdapter(type(self)).dump_python(self, mode="json"))

    @classmethod
    def from_json(cls, stored: StoredPreprocessing) -> Self:
        """Rebuild the preprocessor from what `to_json` returned. An override must ignore any further keys."""
        return TypeAdapter(cls).validate_python(stored)


def to_stored(preprocessor: Preprocessor) -> dict[str, Any]:
    """Return a preprocessor as the plain data that a model stores, with its `kind`."""
    return {"kind": preprocessor.kind, **preprocessor.to_json()}


def from_stored(stored: StoredPreprocessing, place: str = "the model's preprocessing") -> Preprocessor | None:
    """Return a model's preprocessor, or None if it stores none. `place` says in messages where it is stored."""
    if not (kind := stored.get("kind")):
        return None
    if (component := _registered(kind)) is None:
        raise InputError(f"{place}: no vega.Preprocessor is registered as '{kind}'; import the plug-in that has it")
    try:
        return component.from_json(stored)
    except KeyError as error:
        raise InputError(f"{place}: the key {error} is missing") from error
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        fault = "is missing" if first["type"] == "missing" else f"is damaged: {first['msg']}"
        raise InputError(f"{place}: the key '{key}' {fault}") from error


def input_placeholder(fitted_to: Mapping[str, Any]) -> str:
    """Return what stands for a model's input on a command line, such as `IMAGES`."""
    if not (kind := (fitted_to.get("preprocessing") or {}).get("kind")):
        return "INPUTS.npy"
    return (_registered(kind) or Preprocessor).placeholder


def own_preprocessor(dataset: object) -> Preprocessor | None:
    """Return the preprocessor that a user's dataset brings. Raises InputError if a model could not store it."""
    if not isinstance(own := getattr(dataset, "preprocessor", None), Preprocessor):
        return None
    name = type(own).__name__
    if _registered(own.kind) is None:
        raise InputError(f"register {name} as ClassType.PREPROCESSOR under the name '{own.kind}', which is its `kind`")
    if not is_dataclass(own) and type(own).to_json is Preprocessor.to_json:
        raise InputError(f"{name} must be a dataclass, or define to_json and from_json")
    if taken := sorted(own.to_json().keys() & {"kind", "transforms", "scale"}):
        raise InputError(f"{name} stores '{taken[0]}', a key that models use for themselves; give it another name")
    return own


def _registered(kind: object) -> type[Preprocessor] | None:
    if not ClassFactory.is_exists(ClassType.PREPROCESSOR, str(kind)):
        return None
    component = ClassFactory.get_cls(ClassType.PREPROCESSOR, str(kind))
    return component if isinstance(component, type) and issubclass(component, Preprocessor) else None
