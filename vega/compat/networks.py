"""The package `vega.networks.pytorch`, from which Vega's plug-ins import networks and their base class."""

from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGE = "vega.networks.pytorch"
_SUBPACKAGES = ("backbones", "blocks", "customs", "heads", "losses", "necks", "network", "ops")


class TorchNetworks:
    """An import finder that makes each of those packages offer the base class, and all networks and losses by name."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        """Return a spec for one of the packages. Any other name below them raises ImportError, with our own."""
        if name != PACKAGE and not name.startswith(f"{PACKAGE}."):
            return None
        if name != PACKAGE and name.removeprefix(f"{PACKAGE}.") not in _SUBPACKAGES:
            raise ImportError(_refusal(name), name=name)  # `from package import unknown` ends up here too
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to make the empty module."""

    def exec_module(self, module: ModuleType) -> None:
        """Have the module look its names up when they are asked for."""
        vars(module)["__getattr__"] = _look_up


def _look_up(name: str) -> object:
    from vega.registry import ClassFactory, ClassType

    if name in ("Module", "Network"):
        from vega.compat.models import Module

        return Module
    if name[0].isupper() and name in ClassFactory.names(ClassType.NETWORK):
        return lambda **arguments: ClassFactory.get_instance(ClassType.NETWORK, name, **arguments)
    if name[0].isupper() and name in ClassFactory.names(ClassType.LOSS):
        return ClassFactory.get_cls(ClassType.LOSS, name)
    raise AttributeError(name)


def _refusal(name: str) -> str:
    from vega.config.dialect import equivalent_of
    from vega.registry import ClassType

    own = (
        f"use {ours}"
        if (ours := equivalent_of(ClassType.NETWORK, name.rpartition(".")[2]))
        else "use torch.nn's layers"
    )
    offered = f"{PACKAGE} has `Module`, and the networks that `vega list network` shows"
    return f"{name} is Vega's, and is not in this version; {own}. {offered}"
