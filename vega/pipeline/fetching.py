"""Checking the URLs that a pipeline names, and downloading their files before any work."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from vega.config.findings import Findings, blame
from vega.pipeline.check import check_steps
from vega.pipeline.load import Pipeline
from vega.report.progress import Progress
from vega.report.text import counted, show_bytes, show_seconds
from vega.storage.remote.downloads import RUN_VARIABLE, fetching_for_a_run, local_path
from vega.storage.remote.transfers import Advance
from vega.storage.remote.urls import file_urls

_LINE_SECONDS = 5.0


class DownloadLines:
    """Tells of one download as it goes."""

    def __init__(self, url: str, display: Progress) -> None:
        self._url, self._display = url, display
        self._begun: float | None = None
        self._shown = 0.0

    def __call__(self, advance: Advance) -> None:
        now, files = time.monotonic(), counted(advance.all_files, "file")
        size = f"{show_bytes(advance.all_bytes)} in " if advance.all_bytes else ""
        if self._begun is None:
            self._begun = self._shown = now
            self._display.note(f"downloading {self._url}: {size}{files}")
        elif advance.files == advance.all_files:
            self._display.note(f"downloaded {self._url} in {show_seconds(now - self._begun)}")
        elif now - self._shown > _LINE_SECONDS:
            self._shown = now
            self._display.note(f"  {show_bytes(advance.bytes)} and {advance.files:,} of {files} so far")

    def waiting(self) -> None:
        self._display.note(f"waiting for another process that is fetching {self._url}")


@contextmanager
def with_inputs_fetched(pipeline: Pipeline, findings: Findings, display: Progress) -> Iterator[Pipeline]:
    """Yield the pipeline with its URLs as they are, since each node turns them into paths of its own."""
    general = pipeline.general
    urls = [url for step in pipeline.steps if step.section for url in file_urls(step.section)]
    if urls:  # a mistake in the file should not have to wait for a download
        beforehand = copy.deepcopy(findings)
        check_steps(pipeline, beforehand, reads_data=False)
        beforehand.raise_errors()
        general = replace(general, worker=replace(general.worker, env=[*general.worker.env, RUN_VARIABLE]))
    with fetching_for_a_run(general.task.download_path):
        for url in urls:
            with blame(url):
                lines = DownloadLines(url.value, display)
                local_path(url.value, lines, lines.waiting)
        yield replace(pipeline, general=general)
