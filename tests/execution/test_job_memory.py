"""What a job has made must be freed when it ends."""

import gc
import weakref

import pytest
from helpers import digits, one_trial
from torch import nn

import vega
from vega.trainer.distribution import Collectives
from vega.trainer.engines.torch.parallel import GradientAverager


@pytest.mark.parametrize("ending", ["Finished", "Failed", "Stopped"])
def test_no_model_is_alive_once_its_job_has_ended(ending):
    models = []

    @vega.ClassFactory.register("trainer.callback")
    class Watch(vega.Callback):
        def after_train_step(self, index, logs=None):
            models.append(weakref.ref(next(self.trainer.model.parameters())))
            gc.collect(1)  # a longer training makes its objects old by itself
            if ending == "Failed":
                raise ValueError("on purpose")

    found, _ = one_trial(digits(max_train_steps=1, callbacks="Watch"), on_epoch=lambda epoch: ending == "Stopped")
    assert (type(found).__name__, [model() for model in models]) == (ending, [None])


@pytest.mark.parametrize("on_ranks", [False, True])
def test_the_model_of_a_function_is_freed_too(on_ranks):
    models = []

    @vega.ClassFactory.register("trainer")
    def fit(trial):
        model = nn.Linear(2, 2)
        if on_ranks:  # whose hooks on the parameters lead back to the trainer
            model.averager = GradientAverager(model, Collectives(), lambda: model.training)
        else:
            model.step = model.forward
        models.append(weakref.ref(model.weight))
        return 1

    one_trial({"trainer": {"type": "fit"}})
    assert [model() for model in models] == [None]


def test_a_job_does_not_search_older_objects_or_leave_them_hidden():
    vega.ClassFactory.register_cls(lambda trial: 1, "trainer", "fit")
    searched = []

    def count(phase, facts):
        if phase == "start" and facts["generation"] == 2:
            searched.append(len(gc.get_objects()))

    gc.callbacks.append(count)
    try:
        one_trial({"trainer": {"type": "fit"}})
    finally:
        gc.callbacks.remove(count)
    assert max(searched, default=0) < 20_000 < len(gc.get_objects())
