import pytest

from vega.config.binding import build
from vega.config.diagnostics import raising
from vega.config.general import GeneralSettings
from vega.config.limits import Limits, parse_count, parse_latency, parse_size
from vega.config.node import Node
from vega.errors import InputError, VegaError


def read(limits):
    with raising() as diagnostics:
        return build(GeneralSettings, Node.of({"limits": limits}), diagnostics).limits


@pytest.mark.parametrize(
    ("parse", "spellings"),
    [
        (parse_count, {"300k": 300_000, "4.1M": 4_100_000, " 2 m": 2_000_000, "250,000": 250_000, 3e5: 300_000}),
        (parse_size, {"500kB": 500_000, "2 MB": 2_000_000, "64KiB": 65_536, "1.5mib": 1_572_864, 900: 900}),
        (parse_latency, {"5ms": 5.0, "500us": 0.5, "250 µs": 0.25, "0.1s": 100.0, 2: 2.0, "0.3": 0.3}),
    ],
)
def test_limits_are_read_as_people_write_them(parse, spellings):
    assert {text: parse(text) for text in spellings} == spellings
    for text in ("", "0", "-3", "1,5", "0,500", "nan", "inf", "3 apples", "k", "1e999"):
        with pytest.raises(InputError, match="write it like"):
            parse(text)


def test_the_section_gives_numbers_and_names_a_bad_key():
    assert read({"size": "2MB", "latency": 5}).to_json() == {"size": 2_000_000, "latency": 5.0}
    assert not read({})
    with pytest.raises(VegaError, match=r"limits\.latency: '5m' is not a latency"):
        read({"latency": "5m"})
    with pytest.raises(VegaError, match="did you mean 'size'"):
        read({"sise": "2MB"})


def test_a_figure_may_equal_its_limit():
    limits = Limits(parameters="1k", size="2kB")
    assert limits.exceeded(parameters=1000, size=2001, latency=9) == ["2,001 bytes, where the limit is 2,000 bytes"]
