"""The `general` section, with the settings for the whole run. The fields of each class are its keys."""

import math
import os
import re
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from vega.config.binding import Count, Index, NonNegative, Positive
from vega.config.dialect import PLUGIN_GUIDE, Treatment, vega_keys
from vega.config.limits import Limits, parse_budget, parse_duration
from vega.config.node import Node
from vega.errors import InputError, SettingError

_SAFE_NAME = re.compile(r"[^\W][\w .+=,@-]*")
_LONGEST_NAME_BYTES = 120
_HOST = r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}"


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """The section `general.task`: what a task is called, and where it and its backup are kept."""

    task_id: str | None = None
    local_base_path: str = "tasks"
    backup_base_path: str | None = None
    backup_interval: str = "5m"
    download_path: str | None = None  # by default the user's cache folder

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(
        no_effect="best_model_subpath result_subpath use_dloop output_subpath log_subpath worker_subpath"
    )

    def __post_init__(self) -> None:
        if not self.local_base_path:
            raise SettingError("local_base_path", "is empty; name the folder for tasks")
        if self.task_id is not None and (reason := unsafe_name_reason(self.task_id)):
            raise SettingError("task_id", reason)
        if self.backup_base_path == "":
            raise SettingError("backup_base_path", "is empty; name a folder or a URL, or leave it out")
        for key in ("local_base_path", "download_path"):
            if "://" in (getattr(self, key) or ""):
                raise SettingError(key, "is a folder on this machine; for a URL there is general.task.backup_base_path")
        try:
            parse_duration(self.backup_interval)
        except InputError as error:
            raise SettingError("backup_interval", str(error)) from error

    @property
    def backup_seconds(self) -> float:
        """The interval between backups, in seconds."""
        return parse_duration(self.backup_interval)


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """The section `general.worker`: each trial's timeout, environment variables and resources."""

    timeout: Positive | None = None
    env: list[str] = field(default_factory=list)
    cpus: Count = 1  # that a trial asks of a Ray cluster
    gpus: NonNegative | None = None

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="eval_count evaluate_timeout")


@dataclass(frozen=True, kw_only=True)
class LoggerSettings:
    """The section `general.logger`, which sets how much is logged."""

    level: Literal["debug", "info", "warn", "warning", "error", "critical"] = "info"


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    """The section `general.cluster`: the other hosts of a distributed training, or a Ray cluster."""

    address: str | None = None  # of a Ray cluster's head, or `local` or `auto`
    master_ip: str | None = None
    slaves: list[str] = field(default_factory=list)
    listen_port: Annotated[int, Field(ge=1, le=65535)] = 6379
    standalone_boot: bool = False
    platform_launcher: str | None = None

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(
        no_effect="""hccl_port num_workers num_nodes num_workers_per_node show_all_ranks enable_broadcast_buffers
            horovod hccl hccl_server_ip"""
    )

    def __post_init__(self) -> None:
        for key, host in [("master_ip", self.master_ip or "localhost"), *(("slaves", host) for host in self.slaves)]:
            if not re.fullmatch(_HOST, host):
                raise SettingError(key, f"{host!r} is not a host's name or IPv4 address")
        if len(set(self.hosts)) < len(self.hosts):
            raise SettingError("slaves", "names a host twice, or the master")
        if self.slaves and not self.master_ip:
            raise SettingError("master_ip", "is needed with `slaves`: this machine's address, as they see it")
        if self.address and not re.fullmatch(rf"{_HOST}(:\d{{1,5}})?", self.address):
            raise SettingError("address", f"{self.address!r} is not 'local', 'auto' or a Ray head's host:port")

    @property
    def hosts(self) -> list[str]:
        """The addresses of all hosts, with the master's first."""
        return [self.master_ip or "127.0.0.1", *self.slaves]

    @property
    def ray_address(self) -> str | None:
        """The address to give to Ray, with its port, or None if no Ray cluster is asked for."""
        if not (self.address or self.standalone_boot):
            return None
        address = self.address or self.hosts[0]
        return address if address in ("local", "auto") or ":" in address else f"{address}:{self.listen_port}"


@dataclass(frozen=True, kw_only=True)
class GeneralSettings:
    """The top level of the `general` section."""

    plugins: list[str] | str = field(default_factory=list)
    requires: list[str] = field(default_factory=list)
    seed: Index | None = None
    budget: str | None = None
    limits: Limits = field(default_factory=Limits)
    backend: Literal["pytorch", "p", "tensorflow", "t", "mindspore", "m"] = "pytorch"
    device_category: Literal["GPU", "CPU", "NPU", "MPS"] = "GPU"
    ms_execute_mode: Literal[0, 1, "graph", "pynative"] = "graph"
    dataset_sink_mode: bool = False
    workers: Count | None = None
    parallel_search: bool = False
    parallel_fully_train: bool = False
    devices_per_trainer: Count = 1
    clean_worker_dir: bool = True
    skip_trainer_error: bool = True
    stop_after_failures: Index = 5
    tensorboard: bool = False
    data_preparation: Literal[1, 2] = 2  # a task keeps the version with which it began
    python_command: str | None = None  # for ScriptRunner
    quota: Node = field(default_factory=Node)
    task: TaskSettings = field(default_factory=TaskSettings)
    worker: WorkerSettings = field(default_factory=WorkerSettings)
    logger: LoggerSettings = LoggerSettings()
    cluster: ClusterSettings = field(default_factory=ClusterSettings)

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(
        no_effect="""device_evaluate_before_train data_format TF_CPP_MIN_LOG_LEVEL
            calc_params_each_epoch dft workers_num env message_port step_name""",
        unsupported="security",
    )

    @property
    def budget_seconds(self) -> float | None:
        """The budget in seconds, or None if it is left out or switched off."""
        return seconds if self.budget and (seconds := parse_budget(self.budget)) < math.inf else None

    def unsupported(self) -> dict[str, str]:
        """Return the keys whose values this version cannot honor, each with the reason."""
        reasons = {}
        if self.backend in ("tensorflow", "t"):
            remedy = f"choose pytorch or mindspore, or see ScriptRunner in {PLUGIN_GUIDE}"
            reasons["backend"] = f"TensorFlow is not supported; {remedy}"
        if self.device_category == "NPU" and self.backend not in ("mindspore", "m"):
            reasons["device_category"] = "NPUs need `backend: mindspore`"
        if self.device_category == "MPS" and (self.backend in ("mindspore", "m") or self.cluster.ray_address):
            reasons["device_category"] = "MPS is for the pytorch back end on one machine"
        return reasons


def unsafe_name_reason(name: str) -> str | None:
    """Say why a task id or step name cannot name a folder, or return None if it can."""
    if not _SAFE_NAME.fullmatch(name):
        return f"{name!r} names a folder, so it must start with a letter or digit and hold only those and ' _.+=,@-'"
    return f"a name may have {_LONGEST_NAME_BYTES} bytes" if len(name.encode()) > _LONGEST_NAME_BYTES else None


def given_ascend_device() -> str | None:
    """Return the number of the Ascend device that MindSpore's launchers or ModelArts gave this process, if any."""
    return os.environ.get("DEVICE_ID", "").strip() or os.environ.get("ASCEND_DEVICE_ID", "").strip() or None
