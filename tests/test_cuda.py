"""The GPU paths. They skip on a machine without CUDA."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from diffpose.config import configure
from diffpose.data.catalogue import Data
from diffpose.metrics import score
from diffpose.model.model import DiffPose
from diffpose.training.trainer import Trainer

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda:0")


@pytest.fixture(scope="module")
def demo():
    return Data("demo").open()


def advanced(config, dataset, steps, state=None):
    trainer = Trainer(config, dataset, GPU)
    if state:
        trainer.restore(state)
    for _ in range(steps):
        trainer.advance()
    return trainer


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_a_resumed_run_ends_with_the_same_weights(demo, preset):
    config = configure(preset, steps=20)
    straight = advanced(config, demo, 20)
    resumed = advanced(config, demo, 10, deepcopy(advanced(config, demo, 10).state()))
    assert all(torch.equal(one, other) for one, other in zip(straight.weights, resumed.weights))


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_a_step_never_waits_for_the_host(demo, preset):
    trainer = advanced(configure(preset), demo, 5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(20):
            trainer.advance()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.step == 25 and trainer.loss_sum.isfinite()


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_a_replayed_graph_samples_what_the_first_call_did(demo, preset):
    model, (heatmaps, _) = DiffPose(configure(preset)).to(GPU), demo.split("val").read(np.arange(2))
    first = model.sample(heatmaps, seed=1)
    others = [model.sample(heatmaps, seed=seed) for seed in range(2, 7)]
    assert first.is_cpu and not torch.equal(others[-1], others[-2])
    torch.testing.assert_close(model.sample(heatmaps, seed=1), first)


def test_the_gpu_scores_as_the_cpu_does(demo):
    model = advanced(configure("fast", steps=300), demo, 300).model.eval()
    heatmaps, truth = demo.split("val").read(np.arange(200))
    hypotheses = model.sample(heatmaps.to(GPU))
    on_gpu = score(hypotheses, truth)
    np.testing.assert_allclose(on_gpu.mean(), score(hypotheses.cpu(), truth).mean(), rtol=1e-3, atol=1e-2)
    assert on_gpu["mpjpe"].mean() == pytest.approx(score(model.cpu().sample(heatmaps), truth)["mpjpe"].mean(), rel=0.03)
