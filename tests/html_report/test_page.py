"""report.html: what it says, and how it behaves in a browser that has no network."""

import html
import json
import math
import random
import re
import shlex
import shutil
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import X, command, digits, digits_search, needs, run, search, start, status, train, wait_until, write
from markupsafe import escape
from recorded_fit import PETS, item_results, write_fit

import vega
from vega.html_report.importance import importances
from vega.html_report.page import write_page
from vega.report.records import TrialRecord
from vega.storage.layout import TaskFolder

HOSTILE = '</script><img src=x onerror="document.title=1"><a href="x">&amp;{{7*7}}'
FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
TEXTS = f"""
@trainer
def fit(trial):
    if trial.hps["x"] < -3:
        raise ValueError({HOSTILE!r})
    for epoch in trial.epochs:
        trial.report(epoch, size=-trial.hps["x"], **{{{HOSTILE!r}: trial.hps["x"] + 1 / (epoch + 1)}})
"""


def page_data(task="tasks/t"):
    text = Path(task, "report.html").read_text()
    return json.loads(re.search('<script type="application/json" id="data">(.*?)</script>', text)[1])


def charts(task="tasks/t"):
    return {chart["title"]: {line.get("name"): line for line in chart["data"]} for chart in page_data(task)["charts"]}


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    needs(program, "Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@contextmanager
def opened(browser, width=1200):
    """The page alone is copied away. Any request, dialog or complaint fails the test."""
    Path("alone").mkdir(exist_ok=True)
    address, faults = Path(shutil.copy("tasks/t/report.html", "alone")).absolute().as_uri(), []
    page = browser.new_context(offline=True, viewport={"width": width, "height": 800}).new_page()
    page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
    page.on("request", lambda request: request.url != address and faults.append(request.url))
    for event in ("pageerror", "dialog"):
        page.on(event, lambda what: faults.append(what))
    page.goto(address)
    page.wait_for_selector("body[data-drawn]")
    assert page.locator(".chart:has(.main-svg)").count() == len(page_data()["charts"])
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    yield page
    page.context.close()
    assert faults == []


def test_importance_finds_what_was_planted_and_nothing_in_noise():
    def found(result):
        rng = random.Random(0)
        samples = [
            {"rate": 10 ** rng.uniform(-4, 0), "kind": rng.choice("abc"), "idle": rng.random()} for _ in range(80)
        ]
        records = [TrialRecord(id=1, hps=hps, performance={"y": result(hps) + rng.gauss(0, 0.2)}) for hps in samples]
        return importances(records, "y")

    planted = found(lambda hps: (math.log10(hps["rate"]) + 2) ** 2 + (hps["kind"] == "b"))
    assert list(planted) == ["rate", "kind", "idle"]
    assert (planted["rate"] > 0.6, 0.05 < planted["kind"] < 0.3, planted["idle"] < 0.02) == (True, True, True)
    assert max(found(lambda hps: 0).values()) < 0.05


def test_the_charts_show_the_records():
    code = """
    @trainer
    def fit(trial):
        for epoch in trial.epochs:
            trial.report(epoch, loss=abs(trial.hps["x"]) + 1 / (epoch + 1), size=trial.hps["x"])
    """
    write(code, hpo=search(12, objectives={"loss": "min", "size": "max"}, epochs=3))
    result, found = run(), charts()
    losses = [trial.performance["loss"] for trial in result.trials]
    assert sorted(found["Pareto front of hpo"]["front"]["y"]) == [model.performance["loss"] for model in result.models]
    records = sorted({min(losses[: n + 1]) for n in range(12)}, reverse=True)
    assert found["Best so far in hpo"]["best so far"]["y"] == [*records, records[-1]]
    assert found["Learning curves of hpo"]["chosen"]["x"] == [1, 2, 3]
    bars = found["Workers"]["hpo"]
    assert (bars["y"], bars["base"]) == ([1] * 12, sorted(bars["base"]))


def stored_with(fitted_to):
    """Leave a task whose best model has this `fitted_to`."""
    write(hpo=search(1))
    (trial,) = run().trials
    with vega.ReportServer.writing(TaskFolder(Path("tasks/t").absolute())) as reports, reports.store.transaction():
        reports.store.save_trial("hpo", replace(trial, fitted_to=fitted_to))


def panel():
    return re.search('<div id="problem">(.*?)</dl>', Path("tasks/t/report.html").read_text(), re.DOTALL)[1]


@pytest.mark.usefixtures("inline")
def test_the_panel_of_the_problem_is_escaped_and_needs_no_torch():
    stored_with({"problem": {"type": "Classification"}, "preprocessing": {"classes": ["cat", HOSTILE]}})
    program = """import sys, vega
from vega.html_report.page import write_page
write_page(vega.ReportServer("tasks/t"), has_driver=False)
print("torch" in sys.modules)"""
    assert command("python", "-c", program).stdout == "False\n"
    assert f"<dt>2 classes</dt><dd>cat, {escape(HOSTILE)}</dd>" in panel()


@pytest.mark.usefixtures("inline")
def test_a_problem_whose_plug_in_is_not_imported_is_only_named():
    Path("counting.py").write_text("open('imported', 'w')")
    stored_with({"problem": {"type": "counting.Counting", "most": 9}})
    with vega.ReportServer("tasks/t") as reports:
        write_page(reports, has_driver=False)
    assert panel().endswith("<dl><div><dt>problem</dt><dd>counting.Counting</dd></div>")
    assert not Path("imported").exists()


def cells(page, part):
    """The text of the rows of the table in the element with this id."""
    body = re.search(f'id="{part}">.*?<tbody>(.*?)</tbody>', page, re.DOTALL)[1]
    rows = (re.findall("<t[dh][ >].*?</t[dh]>", row, re.DOTALL) for row in body.split("</tr>")[:-1])
    return [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in rows]


def test_the_curves_keep_probed_and_fine_tuned_scores_apart_and_mark_the_limit_and_the_choice():
    write_fit(count=300)
    found = charts()
    size, latency = (found[f"Validation balanced error against {cost}"] for cost in ("size", "latency"))
    assert (len(size["probed"]["x"]), len(size["fine-tuned"]["x"]), len(latency["fine-tuned"]["x"])) == (294, 6, 6)
    assert size["front"]["x"] == sorted(size["fine-tuned"]["x"])
    assert set(size["front of the probed"]["x"]) < set(size["probed"]["x"])
    assert (size["chosen"]["x"], size["chosen"]["y"]) == ([342_345], [pytest.approx(0.1332, abs=1e-4)])
    assert page_data()["charts"][0]["layout"]["shapes"][1]["x0"] == 500_000
    assert not {"Best so far in search", "Pareto front of search"} & found.keys()
    bars = found["What mattered in search"][None]["text"]
    assert [text.partition(":")[0] for text in bars] == ["network.stages", "dataset.transforms"]
    table = page_data()["tables"][0]
    assert ("seconds" in table["columns"], table["shared"]) == (False, {"trainer.epochs": 3})
    assert [row[1] for row in table["rows"][:7]] == [
        "finished, tuned, chosen",
        *["stopped, tuned"] * 5,
        "stopped, probe",
    ]


def test_each_point_with_weights_has_a_command_that_a_shell_reads_back():
    task = "my tasks/it's $(t)"
    page = write_fit(task, limits={"parameters": "400k"})
    assert "Validation balanced error against parameters" in charts(task)
    rows = cells(page, "points")
    assert rows[0][:5] == ["2", "28.2%", "20,111", "50 kB", "0.284 ms"]
    assert [row[-1] for row in rows] == ["", "", "", "chosen", "over a limit", "over a limit"]
    commands = [shlex.split(html.unescape(text)) for text in re.findall('"command">(vega (?:export|fit).*?)<', page)]
    flags = ["--step", "search", "--model", "2", "--end-to-end", "-o", f"{task}/export-2"]
    assert commands[0] == ["vega", "export", task, *flags]
    assert commands[6][3:7] == ["--step", "refit", "--model", "1"]
    assert [words[-1] for words in commands[1::2]] == ["20.2k", "55k", "140k", "313k", "700k", "1.5M"]


@pytest.mark.usefixtures("inline")
def test_an_ordinary_search_is_drawn_against_its_parameters():
    space = [{"key": "network.widths", "type": "CATEGORY", "range": [2, 8]}]
    write("", search=digits_search(space, epochs=1) | {"search_algorithm": {"type": "GridSearch"}})
    wanted = {(t.performance["parameters"], round(1 - t.performance["accuracy"], 6)) for t in run().trials}
    drawn = charts()["Validation error against parameters"]["finished"]
    assert (set(zip(drawn["x"], drawn["y"], strict=True)), len(wanted)) == (wanted, 2)
    assert [title for title in charts() if "latency" in title or "Pareto" in title] == []


def test_few_classes_have_a_matrix_and_the_weakest_comes_first():
    page = write_fit(results=item_results(PETS | {"owl": {}}))
    assert cells(page, "recall") == [
        ["dog", "30", "90.0%", "84.4%"],
        ["cat", "50", "90.0%", "97.8%"],
        ["fox", "3", "100.0%", "60.0%"],
        ["owl", "0", "n/a", "n/a"],
    ]
    assert cells(page, "confusions")[:2] == [["cat", "45", "5", "", ""], ["dog", "1", "27", "2", ""]]


def test_a_long_network_is_drawn_stage_by_stage():
    stages = re.findall('<div class="stage">\n<h3>(.*?)</h3>', write_fit())
    assert stages == ["input", "stem", *(f"blocks.{number}" for number in range(5)), "head"]


def many_classes(count):
    return item_results({f"c{n}": {f"c{n}": 4, f"c{(n + 1) % count}": 9 if n == 77 else 1} for n in range(count)})


def test_many_classes_have_their_most_confused_pairs_instead():
    page = write_fit(results=many_classes(136))
    assert cells(page, "confusions")[0] == ["c77", "c78", "9 of 13"]
    assert "These pairs make up 38 of the 144 mistakes." in page


def test_labels_have_no_confusions_and_a_perfect_model_no_mistakes():
    page = write_fit(results=replace(item_results({"a": {"a": 4}, "b": {"b": 2}}), target="labels"))
    assert [row[2] for row in cells(page, "recall")] == ["100.0%", "100.0%"]
    assert ('id="confusions"' in page, "made no mistake" in page) == (False, True)


def test_a_live_task_and_a_killed_one_have_a_page_and_the_pause_is_left_out_of_its_time():
    code = """
    @trainer
    def fit(trial):
        if trial.id == 3 and once("waiting"):
            time.sleep(60)
        return {"loss": trial.hps["x"]}
    """
    write(code)
    with start() as driver:
        try:
            wait_until(Path("waiting").exists)
            assert command("vega", "report", "tasks/t").stdout == "Wrote tasks/t/report.html\n"
        finally:
            driver.kill()
    assert re.search(r"badge running.*No model is chosen yet", Path("tasks/t/report.html").read_text(), re.DOTALL)
    with vega.ReportServer("tasks/t") as reports:
        assert "The run was interrupted" in write_page(reports, has_driver=False).read_text()
    spent, pause = status()["seconds"], 1
    time.sleep(pause)
    first, _, third = run(resume=True).trials
    starts = charts()["Workers"]["hpo"]["base"]
    assert spent < starts[2] < status()["seconds"] + 1  # a kill loses the time since the last save
    assert starts[2] - starts[0] < third.stints[-1][1] - first.stints[0][1] - pause


@pytest.mark.slow
def test_a_real_run_opens_with_its_answer_on_any_screen(browser):
    space = [{"key": "network.widths", "type": "INT", "range": [4, 12]}]
    sweep = digits("SweepPipeStep") | {"pipe_step": {"type": "SweepPipeStep", "matrix": {"trainer.epochs": [1, 2]}}}
    searching = digits_search(space, 8, desc={"type": "ConvNet", "stages": 2, "block": "residual"}, epochs=2)
    write("", sweep=sweep, search=searching, train=digits(desc=None, epochs=3), export={"pipe_step": "ExportPipeStep"})
    best = run(budget="2m").best
    assert {"forecast", "actual"} == charts()["Forecast and actual time"].keys()
    for width in (1200, 360):
        with opened(browser, width) as page:
            answer = page.inner_text("#answer")
            for part in (
                f"{best.performance['test_accuracy']:.2%}",
                f"{best.performance['parameters']:,}",
                " kB",
                " ms",
            ):
                assert part in answer
            assert page.locator("#answer .command").bounding_box()["y"] < 750
            assert page.inner_text("#answer .command") == "vega predict tasks/t/output/export/model IMAGES"
            assert page.locator("#network .box.residual").count() == 2
            assert f"3, {best.desc['widths']} · norm · relu" in page.inner_text("#network")
            assert page.locator(".trials:has-text('Sweep sweep') tbody tr").count() == 2
            assert "torch" in page.inner_text("#repeat")


@pytest.mark.slow
def test_users_text_stays_text_in_a_failed_run(browser):
    space = [X, {"key": HOSTILE, "type": "CATEGORY", "range": [HOSTILE, "b"]}]
    failing = search(2, [X | {"range": [-5, -4]}])
    write(TEXTS, first=search(30, space, objectives={HOSTILE: "min", "size": "min"}, epochs=2), second=failing)
    with pytest.raises(vega.RunFailed):
        run()
    with opened(browser) as page:
        assert f"ValueError: {HOSTILE}" in page.inner_text("#trouble .cause")
        page.locator(".chart").first.scroll_into_view_if_needed()
        page.locator(".chart .point").first.hover(force=True)
        assert "<img src=x" in page.text_content(".hovertext")
        assert page.locator(".ytitle").first.text_content().startswith("</script><img src=x")
        page.locator(".trials input").first.fill("FAILED")
        page.locator("tr.error summary").first.click()
        assert "plugin.py" in page.locator("tr.error pre").first.inner_text()
        assert (page.locator("img, a").count(), page.title()) == (0, "t · vega-nas")


@pytest.mark.slow
def test_ten_thousand_trials_sort_and_filter(browser):
    write(hpo=search(1))
    (model,), rng = run().trials, random.Random(0)
    losses = [0.0, *(rng.random() for _ in range(9999))]
    with vega.ReportServer.writing(TaskFolder(Path("tasks/t").absolute())) as reports:  # running them takes long
        with reports.store.transaction():
            for number, loss in enumerate(losses, start=1):
                reports.store.save_trial("hpo", replace(model, id=number, performance={"loss": loss}))
        write_page(reports, has_driver=False)
    with opened(browser) as page:
        assert page.locator("*").count() < 5000  # what keeps it quick
        first = page.locator("tbody tr td").first
        assert first.inner_text() == str(losses.index(min(losses)) + 1)
        for _ in range(2):
            page.get_by_role("button", name="loss").click()
        assert first.inner_text() == str(losses.index(max(losses)) + 1)
        page.get_by_role("button", name="Next").click()
        assert page.inner_text(".controls span") == "21 to 40 of 10,000"
        page.fill(".trials input", "chosen")
        assert page.locator("tbody tr").count() == 1


@pytest.mark.slow
@pytest.mark.parametrize("width", [1366, 360])
def test_a_fit_opens_with_the_file_to_ship_and_shows_names_as_text(browser, width):
    write_fit(results=item_results({HOSTILE: {HOSTILE: 5, "b": 2}, "b": {"b": 6}}, path="{}{}"), count=400)
    with opened(browser, width) as page:
        assert page.inner_text(".file") == "tasks/t/export/model.onnx"
        assert page.locator(".caveat").bounding_box()["y"] < 750
        assert page.locator("#recall td.name").first.inner_text() == HOSTILE
        assert page.locator("#mistakes figure").get_attribute("title") == f"{HOSTILE}2"
        assert page.evaluate("[...document.images].map((image) => image.naturalWidth)") == [96]
        assert (page.locator("a").count(), page.title()) == (0, "t · vega-nas")
        page.locator("#points input").last.check()
        assert "--model 6 " in page.locator(".commands:visible").inner_text()


@pytest.mark.slow
def test_a_table_of_many_columns_shows_every_value_without_scrolling(browser):
    keys = [f"own.optimizer.params.setting_{number}" for number in range(24)]
    write(hpo=search(3, [X, *(X | {"key": key} for key in keys)]))
    trials = run().trials
    with opened(browser, 1366) as page:
        assert page.evaluate("[...document.querySelectorAll('.scroll')].every((e) => e.scrollWidth <= e.clientWidth)")
        assert page.locator("tbody tr:not(.folded) td, tbody .folded span").count() == 3 * (25 + 5)
        page.get_by_role("button", name="setting_23").click()
        lowest = min(trials, key=lambda trial: trial.hps["own.optimizer.params.setting_23"])
        assert page.locator("tbody td").first.inner_text() == str(lowest.id)


@pytest.mark.usefixtures("inline")
def test_a_star_marks_the_epoch_that_a_final_model_has_kept():
    code = """
    @trainer
    def fit(trial):
        for epoch in trial.epochs:
            trial.report(epoch, loss=[3, 1, 2][epoch])
    """
    write(code, hpo=search(1, objectives={"loss": "min"}, epochs=3), train=train(epochs=3))
    run()
    assert "kept" not in charts()["Learning curves of hpo"]
    kept = charts()["Learning curves of train"]["kept"]
    assert (kept["x"], kept["y"]) == ([2], [1])
