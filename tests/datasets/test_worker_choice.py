"""`num_workers: auto` keeps the number of loader workers that made the steps fastest, and changes no batch."""

import pytest

from vega.datasets.worker_choice import WorkerChoice


def chosen(waits, most=16, step=0.05, batches=70, epochs=8):
    """Run epochs on a simulated clock, where a batch takes `waits[workers]` to arrive. Return the counts in use."""
    now, used = 0.0, []

    def batches_from(first, workers):
        nonlocal now
        for number in range(first, batches):
            now += waits[workers]
            used.extend([workers] if used[-1:] != [workers] else [])
            yield number

    choice = WorkerChoice(most, lambda: now)
    for _ in range(epochs):
        read = []
        for number in choice.read(batches_from):
            read.append(number)
            now += step
        assert read == list(range(batches))
    return used


@pytest.mark.parametrize("batches", [3, 70])
@pytest.mark.parametrize(
    ("waits", "most", "used"),
    [
        ({0: 0.004}, 16, [0]),
        ({0: 0.2, 2: 0.05, 4: 0.0}, 16, [0, 2, 4]),
        ({0: 0.05, 2: 0.06}, 16, [0, 2, 0]),
        ({0: 0.2, 2: 0.05, 4: 0.045}, 16, [0, 2, 4, 2]),
        ({0: 0.9, 2: 0.4, 3: 0.25}, 3, [0, 2, 3]),
        ({0: 0.1, 1: 0.05}, 1, [0, 1]),
    ],
)
def test_workers_are_added_while_the_steps_wait_and_get_faster(waits, most, used, batches):
    assert chosen(waits, most, batches=batches, epochs=600 // batches) == used


def test_a_short_training_starts_no_worker():
    assert chosen({0: 0.05}, batches=10, epochs=1) == [0]
