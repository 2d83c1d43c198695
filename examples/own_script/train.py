"""An ordinary training script. The four lines with `agent` are all that it needs to be tuned."""

import argparse
import pickle
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier

from vega import TrialAgent

parser = argparse.ArgumentParser()
parser.add_argument("--alpha", type=float, default=1e-4)
parser.add_argument("--loss", default="hinge")
options = parser.parse_args()

agent, saved = TrialAgent(), Path("model.pickle")
images, labels = load_digits(return_X_y=True)
model = SGDClassifier(options.loss, alpha=options.alpha, random_state=0)
if agent.start_epoch:  # after a pause or an interruption
    model = pickle.loads(saved.read_bytes())
for _ in range(agent.epochs):
    model.partial_fit(images[:1400] / 16, labels[:1400], classes=range(10))
    saved.write_bytes(pickle.dumps(model))
    agent.update(performance={"accuracy": model.score(images[1400:] / 16, labels[1400:])})
