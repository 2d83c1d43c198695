"""Turning the limits on a table's model into a quota of parameters, which its search can keep by counting alone."""

from bisect import bisect_right

from vega.config.diagnostics import raising
from vega.config.limits import Limits
from vega.config.node import Node
from vega.datasets.plan import plan_data
from vega.datasets.splits import Data, SourceCache
from vega.errors import InputError
from vega.inference.shipping import LATENCY_MARGIN, Shipment, file_latency
from vega.networks.layers import Layer
from vega.networks.measure import Measure
from vega.networks.spec import describe_layers, require_network
from vega.presets import Section
from vega.steps.shipping import NOISY_LATENCY
from vega.storage.plain_data import to_json
from vega.trainer.dry_run import shape_of

_BYTES_A_PARAMETER = 4
_OTHER_BYTES, _BYTES_AN_EMBEDDING = 3000, 32  # of the file's graph and its card, apart from the preprocessing
_NARROWEST = 4


def room_for_parameters(limits: Limits, preprocessing_bytes: int = 0) -> int | None:
    """Return the most parameters that a float32 file may have under the limits, or None if they set no such number."""
    by_size = limits.size and (limits.size - _OTHER_BYTES - preprocessing_bytes) // _BYTES_A_PARAMETER
    return min((max(most, 0) for most in (limits.parameters, by_size) if most is not None), default=None)


def widths_within(limits: Limits, dataset: Section, usual: tuple[int, int]) -> tuple[int | None, list[int]]:
    """Return the most parameters that an MLP may have on this table, and the range of widths to search under that.

    Raises InputError, with the nearest limit that can be met, if even the narrowest is too large or too slow.
    """
    if not limits:
        return None, list(usual)
    with raising() as diagnostics:
        plan = plan_data(Node.of(dataset), diagnostics)
    assert plan is not None
    data = Data(plan, SourceCache())
    shape = shape_of(data)
    stored = len(to_json(data.preprocessing).encode()) + len(shape.categories) * _BYTES_AN_EMBEDDING

    def described(width: int) -> tuple[Layer, Measure]:
        return describe_layers(require_network(Node.of({"type": "MLP", "widths": width, "depth": 1})), shape)

    def parameters(width: int) -> int:
        return described(width)[1].parameters

    if limits.latency:
        least = file_latency(described(_NARROWEST)[0], shape.input_shape or (), "float32", Shipment(end_to_end=False))
        if least > limits.latency * NOISY_LATENCY:
            nearest = f"{least / LATENCY_MARGIN:.2g}ms"
            raise InputError(f"--max-latency: no network for this table is so fast here; the least is about {nearest}")
    if (most := room_for_parameters(limits, stored)) is None:
        return None, list(usual)
    if (fewest := parameters(_NARROWEST)) > most:
        if limits.parameters and limits.parameters < fewest:
            raise InputError(f"--max-parameters: no network for this table is so small; the least is {fewest}")
        kilobytes = -(-(fewest * _BYTES_A_PARAMETER + _OTHER_BYTES + stored) // 1000)
        raise InputError(f"--max-size: no file for this table is sure to be so small; the least is {kilobytes}kB")
    widths = range(_NARROWEST, usual[1] + 1)
    widest = widths[bisect_right(widths, most, key=parameters) - 1]
    return most, sorted({min(usual[0], max(_NARROWEST, widest // 4)), widest})
