"""A network named by where Python finds it, such as `torchvision.models.resnet18`."""

import inspect
import pkgutil
import re
from typing import Any

from vega.config.signature import signature_of
from vega.errors import InputError
from vega.registry import ClassFactory, ClassType
from vega.users_code import is_users_file

_PATH = re.compile(r"[^\W\d]\w*([.:][^\W\d]\w*)+")
_VEGAS_PREFIX = "torchvision_"
_ZOOS = ("timm.models.", "torchvision.models.")


def is_import_path(name: str) -> bool:
    is_path = _PATH.fullmatch(name) or name.startswith(_VEGAS_PREFIX)
    return bool(is_path) and not ClassFactory.is_exists(ClassType.NETWORK, name)


def import_network(name: str) -> Any:
    """Descriptions are passed around like data, so one may name only what plainly makes a module."""
    from torch import nn

    path = re.sub(f"^{_VEGAS_PREFIX}", "torchvision.models.", name)
    try:
        found = pkgutil.resolve_name(path)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {path}: {error}; install that package with pip") from error
    except (ImportError, AttributeError) as error:
        raise InputError(f"cannot import {path}: {error}") from error
    made = found if inspect.isclass(found) else getattr(found, "__annotations__", {}).get("return")
    is_own = inspect.isfunction(found) and is_users_file(inspect.getfile(found))
    if is_own or is_from_a_zoo(found) or (inspect.isclass(made) and issubclass(made, nn.Module)):
        return found
    raise InputError(f"{path} is neither a torch.nn.Module class nor a function that is annotated to return one")


def is_from_a_zoo(component: Any) -> bool:
    """Their functions take `num_classes` among their keywords without naming it."""
    is_public = inspect.isfunction(component) and not component.__name__.startswith("_")
    return is_public and component.__module__.startswith(_ZOOS) and signature_of(component).takes_any_keyword
