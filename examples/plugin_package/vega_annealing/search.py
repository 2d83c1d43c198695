import math
import random

import vega


class Annealing(vega.SearchAlgorithm):
    """Redraw one value of the current sample, and move on even to a worse one while the temperature is high."""

    def __init__(self, search_space, temperature: float = 0.1, cooling: float = 0.8):
        super().__init__(search_space)
        self.temperature, self.cooling = temperature, cooling
        self.rows = []
        self.current, self.reward = None, -math.inf

    def search(self):
        row = self.search_space.get_sample_space(1)[0]
        if self.current is not None:
            moved, column = self.current.copy(), random.randrange(len(row))
            moved[column] = row[column]
            row = moved if self.search_space.contains(self.search_space.decode(moved)) else row
        self.rows.append(row)
        return len(self.rows), self.search_space.decode(row)

    def update(self, record):
        reward = record["rewards"]  # None if the trial failed
        if reward is not None and reward >= self.reward + self.temperature * math.log(1 - random.random()):
            self.current, self.reward = self.rows[record["worker_id"] - 1], reward
        self.temperature *= self.cooling

    @property
    def is_completed(self):
        return len(self.rows) >= self.config.get("trials", 20)
