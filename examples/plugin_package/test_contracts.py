from vega.testing import AlgorithmContract, NetworkContract


class TestAnnealing(AlgorithmContract):
    algorithm = {"type": "Annealing"}


class TestGatedMLP(NetworkContract):
    desc = {"type": "GatedMLP", "width": 8}
