"""What a training script uses to read its trial and to report on it, when a `ScriptRunner` has started it."""

import json
import os
import socket
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vega.config.attributes import Config
from vega.errors import InputError

TRIAL_FILE = ".trial"
TRIAL_VARIABLE = "VEGA_TRIAL_FILE"  # the file's path, for a script that changes its working directory


class TrialAgent:
    """A training script's link to its trial: read `epochs`, `hps` and `model_desc`, and report with `update`.

    After a pause or an interruption `start_epoch` is above 0, and the working directory is as at the last `update`.
    """

    def __init__(self) -> None:
        try:
            facts = json.loads(Path(os.environ.get(TRIAL_VARIABLE, TRIAL_FILE)).read_bytes())
        except FileNotFoundError:
            raise InputError("a TrialAgent works in a script that a pipeline's ScriptRunner has started") from None
        self._address: str = facts["address"]
        self.step_name: str = facts["step_name"]
        self.worker_id: int = facts["worker_id"]
        self.seed: int = facts["seed"]
        self.epochs: int = facts["epochs"]
        self.start_epoch: int = facts["start_epoch"]
        self.weights_file: str | None = facts["weights_file"]
        self.hps, self.model_desc = Config(facts["hps"]), Config(facts["model_desc"])

    def update(self, performance: Mapping[str, object] | None = None, **fields: Any) -> dict[str, Any]:
        """Record an epoch's metrics, and return the record. Does not return if the trial is stopped."""
        request = {"performance": dict(performance or {})}
        if "desc" in fields:
            request["desc"] = fields.pop("desc")
        if fields:
            warnings.warn(f"update records only `performance` and `desc`, not {', '.join(fields)}", stacklevel=2)
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as stream:
            connection.connect(self._address)
            connection.sendall(json.dumps(request, default=_number).encode() + b"\n")
            if not (reply := stream.readline()):
                raise SystemExit(0)
        own = {"step_name": self.step_name, "worker_id": self.worker_id, "hps": self.hps, "desc": self.model_desc}
        return own | dict(json.loads(reply))

    def get_record(self) -> dict[str, Any]:
        """Return the trial's record, without reporting anything."""
        return self.update()

    def request(self, action: str, **fields: Any) -> dict[str, Any]:
        """Call `update` or `get_record` by the name that Vega's scripts use."""
        if action not in ("update_record", "get_record"):
            raise InputError(f"there is no request {action!r}; there are 'update_record' and 'get_record'")
        return self.update(**fields) if action == "update_record" else self.get_record()


def _number(value: object) -> object:
    """Convert a tensor or a NumPy value for JSON."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a metric must be a number, not a {type(value).__name__}")
    return value.tolist()
