"""Everything from one script: `python examples/script.py`. What it registers reaches the workers."""

from torch import nn

import vega
from vega import ClassFactory, ClassType


@ClassFactory.register(ClassType.NETWORK)
class Perceptron(nn.Sequential):
    def __init__(self, num_classes: int, hidden: int = 32):
        super().__init__(nn.Flatten(), nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, num_classes))


bowl = vega.optimize(lambda hps: (hps["x"] - 1) ** 2, [{"key": "x", "type": "FLOAT", "range": [-5, 5]}], trials=20)
print("the bowl is lowest near", bowl.best_hps)

result = vega.run(
    {
        "pipeline": ["search"],
        "search": {
            "pipe_step": {"type": "SearchPipeStep"},
            "search_algorithm": {"type": "GridSearch"},
            "search_space": {"hyperparameters": [{"key": "network.hidden", "type": "ORDINAL", "range": [8, 64]}]},
            "dataset": {"type": "Digits"},
            "model": {"model_desc": {"type": "Perceptron"}},
            "trainer": {"epochs": 5, "optimizer": {"type": "Adam", "params": {"lr": 0.01}}},
        },
    }
)
print(vega.load_model(result.best))
