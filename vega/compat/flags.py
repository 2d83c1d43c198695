"""Vega's flags of a run, as ours and as changes to the file."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from vega.config.diagnostics import refusal
from vega.config.node import Node, Origin
from vega.config.reader import parse_scalar

_KEYS = {
    "-b --backend": "general.backend",
    "-dt --dataset": "*.dataset.type",
    "-bs --batch_size": " ".join(f"*.dataset.{part}.batch_size" for part in ("common", "train", "val", "test")),
    "-es --epochs": "*.trainer.epochs",
    "-ps --parallel_search": "general.parallel_search",
    "-pt --parallel_fully_train": "general.parallel_fully_train",
    "-sa --standalone_boot": "general.cluster.standalone_boot",
    "-mi --master_ip": "general.cluster.master_ip",
    "-p --listen_port": "general.cluster.listen_port",
    "-ws --num_workers": "general.cluster.num_workers",
}
_KEYS_BY_FLAG = {flag: keys.split() for flags, keys in _KEYS.items() for flag in flags.split()}
_OURS = {"-d": "--device_target", "--device": "--device_target", "-dp": "--data_dir", "--data_path": "--data_dir"}
_STARTUPS = ("example", "benchmark")


def split_flags(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the arguments that are left for our own parser, and the options that the others stand for."""
    words, ours = deque(arguments), []
    flagged: list[tuple[str, Node]] = []
    options: dict[str, Any] = {"flagged": flagged}
    while words and words[0] != "--":
        flag, equals, attached = (word := words.popleft()).partition("=")
        origin = Origin(flag)
        if flag in _KEYS_BY_FLAG:
            text = attached if equals else _value(flag, words)
            flagged += [(key, Node(parse_scalar(text), origin, text)) for key in _KEYS_BY_FLAG[flag]]
        elif flag in ("-sv", "--slaves"):
            hosts = [attached if equals else _value(flag, words)]
            while words and not words[0].startswith("-") and not words[0].endswith((".yml", ".yaml", ".json", ".py")):
                hosts.append(words.popleft())
            flagged.append(("general.cluster.slaves", Node.of(hosts, origin)))
        elif flag == "--startup" or (flag == "-s" and words and words[0] in _STARTUPS):
            if (startup := attached if equals else _value(flag, words)) not in _STARTUPS:
                raise refusal(origin, f"takes {' or '.join(_STARTUPS)}")
            options["overlay"] = startup if startup == "benchmark" else None
        elif word in ("-s", "--security"):
            flagged.append(("general.security", Node(True, origin)))
        elif word not in ("-m", "--modify", "-f", "--force"):  # there is nothing here for these to switch
            ours.append(_OURS.get(flag, flag) + equals + attached)
    return [*ours, *words], options


def _value(flag: str, words: deque[str]) -> str:
    if not words or words[0].startswith("-"):
        raise refusal(Origin(flag), "needs a value")
    return words.popleft()
