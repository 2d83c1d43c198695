"""How MindSpore's ranks find each other: at a scheduler process, as under msrun, or on Ascend by a rank table."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from vega.workers.process import python_command
from vega.workers.ranks.addresses import listen_at
from vega.workers.ranks.rank import Meeting

MEETING_SECONDS = 300
_OF_A_CLUSTER = ("MS_ROLE", "MS_NODE_ID", "MS_WORKER_NUM", "MS_SCHED_HOST", "MS_SCHED_PORT", "RANK_TABLE_FILE", "RANK")


def free_port(address: str) -> int:
    with listen_at(address) as probe:
        return int(probe.getsockname()[1])


def with_scheduler(meeting: Meeting, address: str, table_size: int | None) -> Meeting:
    """HCCL needs none if the group is all of a rank table."""
    if meeting.use_npus and meeting.size == table_size:
        return meeting
    return replace(meeting, scheduler=(address, free_port(address)))


def rank_program(path: Path) -> list[object]:
    return [*python_command("vega.workers.ranks.mindspore_rank"), path]


def without_cluster(environment: Mapping[str, str]) -> dict[str, str]:
    """Drop what tells of the cluster that this command was started in. The snapshot would fill in an unset table."""
    return {name: value for name, value in environment.items() if name not in _OF_A_CLUSTER} | {"RANK_TABLE_FILE": ""}


def in_cluster(environment: Mapping[str, str], meeting: Meeting, rank: int | None) -> dict[str, str]:
    """Return the environment of a rank, or for None of the scheduler."""
    own = {"RANK": str(rank or 0), "RANK_ID": str(rank or 0), "RANK_SIZE": str(meeting.size)}
    if meeting.scheduler is None:
        return without_cluster(environment) | own | {"RANK_TABLE_FILE": environment["RANK_TABLE_FILE"]}
    own |= {"MS_ROLE": "MS_SCHED"} if rank is None else {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank)}
    own |= {"MS_SCHED_HOST": meeting.scheduler[0], "MS_SCHED_PORT": str(meeting.scheduler[1])}
    return (
        without_cluster(environment)
        | own
        | {"MS_WORKER_NUM": str(meeting.size), "MS_TOPO_TIMEOUT": str(MEETING_SECONDS)}
    )
