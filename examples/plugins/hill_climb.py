"""A search algorithm. It keeps no files: on resume its calls are replayed."""

import random

from vega import ClassFactory, ClassType, SearchAlgorithm


@ClassFactory.register(ClassType.SEARCH_ALGORITHM)
class HillClimb(SearchAlgorithm):
    """Redraw one value of the best sample so far."""

    def __init__(self, search_space, steps: int = 10):
        super().__init__(search_space)
        self.max_samples = steps
        self.samples = {}
        self.rewards = {}

    def search(self):
        sample = self.search_space.sample()
        if self.rewards:
            key = random.choice(list(sample))
            sample = self.samples[max(self.rewards, key=self.rewards.get)] | {key: sample[key]}
        worker_id = len(self.samples) + 1
        self.samples[worker_id] = sample
        return {"worker_id": worker_id, "encoded_desc": sample}

    def update(self, record):
        if record["rewards"] is not None:  # None if the trial failed
            self.rewards[record["worker_id"]] = record["rewards"]

    @property
    def is_completed(self):
        return len(self.samples) >= self.max_samples
