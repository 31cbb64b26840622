import numpy as np
import pytest
import torch
from torch import nn

from dataselect.errors import DataselectError
from dataselect.mimic.batches import Batches, even_runs, load_stored
from dataselect.mimic.features import Standardiser
from dataselect.mimic.learners import Classifier, linear_head
from dataselect.mimic.reference import fit_classifier, on_standardised, on_unit_length
from dataselect.mimic.score import GradMimic
from dataselect.mimic.training import HeadTrainer, Record, Scoring, Trainer, trainer_for
from dataselect.progress import Silent

CPU = torch.device("cpu")
GENERATOR = np.random.default_rng(0)
TRUTH = GENERATOR.integers(10, size=1400)
VECTORS = (GENERATOR.normal(size=(10, 64))[TRUTH] + 2 * GENERATOR.normal(size=(1400, 64))).astype(np.float32)
NOISY = np.where(GENERATOR.random(1400) < 0.6, GENERATOR.integers(10, size=1400), TRUTH)
STANDARDISER = Standardiser.fit(VECTORS, CPU)
TRAIN = 400


@pytest.fixture(scope="module")
def reference():
    return fit_classifier(VECTORS[:TRAIN], TRUTH[:TRAIN], 10, STANDARDISER, 0, Silent())


def trainer(reference, reweight=True, network=None, rate=1e-2, kind=None):
    parts = () if network is None else (network, network)
    learner = Classifier(STANDARDISER, linear_head(torch.zeros(10, 64)), *parts)
    batches = Batches(even_runs(TRAIN), load_stored(VECTORS, NOISY, CPU), 32, 4, 0)
    scoring = Scoring(GradMimic(learner.head, reference, "", 0.5), Record.empty(batches), reweight)
    return (kind or trainer_for(learner))(learner, batches, scoring, rate, 1e-3)


def test_reweighting_beats_uniform_weights_under_noise(reference):
    accuracy = {}
    for reweight in (True, False):
        (run := trainer(reference, reweight)).run()
        accuracy[reweight] = (
            run.learner.outputs(torch.tensor(VECTORS[TRAIN:])).argmax(1).numpy() == TRUTH[TRAIN:]
        ).mean()
        scores, wrong = run.scoring.record.scores.mean(0), (NOISY != TRUTH)[:TRAIN]
        assert np.quantile(scores[~wrong], 0.1) > np.quantile(scores[wrong], 0.9)
        np.testing.assert_allclose(run.scoring.record.weights.mean(1), 1, rtol=1e-5)
    assert accuracy[True] > accuracy[False] + 0.1


@pytest.mark.parametrize(("count", "size"), [(3, 32), (100, 32), (1000, 7)])
def test_every_epoch_meets_every_row_once_from_any_starting_step(count, size):
    windows = []

    def load(window):
        windows.append(sum(map(len, window)))
        return ((rows, rows) for rows in window)

    batches = Batches(even_runs(count, 16), load, size, 2, 0, window=90)
    whole = [(batch.epoch, batch.rows.tolist()) for batch in batches.after(0)]
    for epoch in range(2):
        assert sorted(row for at, rows in whole if at == epoch for row in rows) == list(range(count))
    assert len(whole) == batches.steps and max(windows) < 90 + 2 * size
    for done in range(0, batches.steps + 1, 1 + batches.steps // 9):
        assert [(batch.epoch, batch.rows.tolist()) for batch in batches.after(done)] == whole[done:]


@pytest.mark.parametrize("reweight", [True, False])
def test_the_heads_gradient_in_closed_form_trains_as_autograd_does(reference, reweight):
    fast, plain = (trainer(reference, reweight, kind=kind) for kind in (HeadTrainer, Trainer))
    fast.run()
    plain.run()
    torch.testing.assert_close(fast.learner.state_dict(), plain.learner.state_dict(), atol=1e-4, rtol=0)
    np.testing.assert_allclose(fast.scoring.record.scores, plain.scoring.record.scores, atol=1e-4)


class Killed(Exception):
    pass


class KillAfter:
    """A checkpoint that saves at one step and ends the run there."""

    def __init__(self, steps):
        self.left, self.saved = steps, None

    def load(self):
        return self.saved

    def offer(self, state):
        self.left -= 1
        if self.left == 0:
            self.saved = {name: array.copy() for name, array in state().items()}
            raise Killed


def test_a_resumed_run_repeats_the_uninterrupted_one_exactly(reference):
    def fresh():
        torch.manual_seed(0)
        return trainer(
            reference, network=nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(0.3))
        )

    whole, checkpoint = fresh(), KillAfter(17)
    whole.run()
    with pytest.raises(Killed):
        fresh().run(checkpoint)
    (resumed := fresh()).run(checkpoint)
    np.testing.assert_array_equal(resumed.scoring.record.scores, whole.scoring.record.scores)
    torch.testing.assert_close(resumed.learner.state_dict(), whole.learner.state_dict(), rtol=0, atol=0)


def test_divergence_is_an_error(reference):
    with pytest.raises(DataselectError, match="lower --learning-rate"):
        trainer(reference, rate=1e38).run()


def test_a_saved_head_is_the_same_function_in_another_pool(reference):
    other, vectors = Standardiser.fit(VECTORS[:50] + 1, CPU), torch.tensor(VECTORS[:20])
    carried = on_standardised(*on_unit_length(reference, STANDARDISER), other)
    torch.testing.assert_close(
        carried(other(vectors)), reference(STANDARDISER(vectors)), atol=1e-4, rtol=1e-4
    )
