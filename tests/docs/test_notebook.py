"""The example notebook, and an interrupt, in a real kernel."""

import time
from pathlib import Path

import pytest
from helpers import ROOT, status, wait_until

pytestmark = pytest.mark.slow
SEARCH = """
import pathlib, time, vega
def objective(hps):
    if len(list(pathlib.Path().glob("trial*"))) > 1 and not pathlib.Path("go").exists():
        pathlib.Path("waiting").touch()
        time.sleep(60)
    pathlib.Path(f"trial{hps['x']}").touch()
    return hps["x"]
result = vega.optimize(objective, {"x": vega.Float(0, 1)}, trials=5, task_id="t", resume=True)
"""


@pytest.fixture
def manager():
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=f"kernel-{time.time_ns()}")
    yield manager
    if manager.has_kernel:
        manager.shutdown_kernel(now=True)


@pytest.mark.lengthy
def test_the_example_runs_and_displays_its_results(manager):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "examples/own_module.ipynb", as_version=4)
    NotebookClient(notebook, km=manager, timeout=240).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.data.get("text/html", "") for output in outputs if output.output_type == "execute_result"]
    assert "The best trials of optimize" in shown[0]
    assert "<td>shipped</td>" in shown[1]
    assert notebook.cells[-1].outputs[0].data["text/plain"] == "True"


def test_progress_is_drawn_and_an_interrupt_leaves_a_task_to_resume(manager):
    manager.start_kernel()
    client, messages = manager.client(), []
    client.start_channels()
    client.wait_for_ready(60)
    client.execute(SEARCH, stop_on_error=False)  # or the kernel may drop the next request too
    wait_until(Path("waiting").exists, 60)
    manager.interrupt_kernel()
    assert "task_id='t', resume=True" in "".join(client.get_shell_msg(timeout=60)["content"]["traceback"])
    assert [trial["status"] for trial in status()["steps"][0]["trials"]] == ["finished", "finished", "interrupted"]
    Path("go").touch()
    assert client.execute_interactive(SEARCH, timeout=60, output_hook=messages.append)["content"]["status"] == "ok"
    client.stop_channels()
    assert (status()["status"], len(list(Path().glob("trial*")))) == ("finished", 5)
    drawn = [each["content"]["data"]["text/html"] for each in messages if each["msg_type"] == "update_display_data"]
    assert any("/5 trials" in html for html in drawn)
