"""Starting MindSpore's ranks on this machine through its own launcher."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from vega.workers.ranks.addresses import LOOPBACK
from vega.workers.ranks.group import LAUNCHER, Command, Launcher
from vega.workers.ranks.mindspore_cluster import MEETING_SECONDS, free_port, rank_program, without_cluster
from vega.workers.ranks.mindspore_rank import DEVICES_VARIABLE
from vega.workers.ranks.rank import Meeting
from vega.workers.resources import Slot


class Msrun(Launcher):
    def meeting(self, planned: Meeting) -> Meeting:
        return replace(planned, scheduler=(LOOPBACK, free_port(LOOPBACK)))

    def commands(self, path: Path, meeting: Meeting, slot: Slot) -> list[Command]:
        assert meeting.scheduler is not None
        logs = Path(meeting.socket).parent
        for rank in range(meeting.size):  # so that their lines come to us at once, and the last ones too
            (logs / f"worker_{rank}.log").symlink_to("/dev/stdout")
        flags = {
            "worker_num": meeting.size,
            "local_worker_num": meeting.size,
            "master_addr": meeting.scheduler[0],
            "master_port": meeting.scheduler[1],
            "cluster_time_out": MEETING_SECONDS,
            "join": True,
            "log_dir": logs,
            "tail_worker_log": meeting.size,  # no rank's
        }
        # It starts only the `python3` that it finds on the path.
        program = ["python3", *rank_program(path)[1:]]
        own = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])}
        own |= {DEVICES_VARIABLE: slot.npu} if slot.npu else {}
        msrun = [sys.executable, "-P", "-m", "mindspore.parallel.cluster.run"]
        arguments = [*msrun, *(f"--{name}={value}" for name, value in flags.items()), *program]
        return [Command(LAUNCHER, arguments, without_cluster(os.environ | slot.environment()) | own)]
