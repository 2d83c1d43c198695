"""`vega ascend-launch`."""

from collections.abc import Sequence
from pathlib import Path

from vega.ascend.launch import run_ranks
from vega.ascend.launch_plan import LocalRank
from vega.ascend.launch_script import write_launch_script
from vega.cli.output import print_line, print_table
from vega.config.rank_table import RankTable, Server
from vega.report.text import counted


def launch(ranks: Sequence[LocalRank], table: RankTable, server: Server, cmd_file: Path | None) -> None:
    rows = [[rank.device.rank, rank.device.id, _span(rank.cores), str(rank.log)] for rank in ranks]
    title = f"Server {server.id} has {len(ranks)} of {counted(table.size, 'rank')}"
    print_table(title, ["rank", "device", "cores", "log"], rows)
    if cmd_file:
        write_launch_script(ranks, cmd_file)
        print_line(f"Wrote {cmd_file}; nothing was started.")
    else:
        run_ranks(ranks)
        print_line(f"{counted(len(ranks), 'rank')} finished.")


def _span(cores: Sequence[int]) -> str:
    is_run = len(cores) > 1 and cores[-1] - cores[0] == len(cores) - 1
    return f"{cores[0]}-{cores[-1]}" if is_run else ",".join(map(str, cores))
