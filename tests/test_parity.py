"""Against what the authors' code computes, with the same untrained weights."""

import runpy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import diffpose
from diffpose.candidates import Candidates
from diffpose.metrics import score
from diffpose.model.heads.schedule import cosine_betas
from diffpose.model.kernels import Int8Dense, works
from diffpose.observation import Observation
from diffpose.speed.straightforward import Straightforward


@pytest.fixture(scope="module")
def expected(shared):
    with np.load(shared / "parity/expected.npz") as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


@pytest.fixture(scope="module")
def model(shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("authors") / "model-700.pt"
    torch.save(runpy.run_path(shared / "parity/make_checkpoint.py")["checkpoint"]("diffpose"), path)
    return diffpose.load(path, device="cpu").requires_grad_(False)


def test_schedule(model, expected):
    assert_close(cosine_betas(25).float(), expected["buffer/betas"])
    deviations = torch.tensor([model.head.schedule.posterior(step, step - 1).std for step in range(25)])
    assert_close(deviations**2, expected["buffer/posterior_variance"])


def test_condition(model, expected):
    xy = expected["candidates_xy"].long()
    value = expected["heatmaps"].float().flatten(2).gather(2, xy[..., 1] * 64 + xy[..., 0])
    assert_close(model.embedding(Observation(Candidates(xy, value))), expected["condition"])


def step_mean(head, noisy, step, noise):
    return head.schedule.posterior(step, step - 1).mean(head.implied_clean(noisy, step, noise), noisy)


def test_one_reverse_step(model, expected):
    noisy, steps = expected["noisy"], expected["t"]
    noise = model.head.denoiser(noisy, steps[:, None], model.head.denoiser.context(expected["condition"]))
    assert_close(noise, expected["predicted_noise"])
    means = torch.stack([step_mean(model.head, *each) for each in zip(noisy, steps.tolist(), noise)])
    assert_close(means, expected["step_mean"], atol=2e-4, rtol=1e-4)


def test_pose_vector(model, expected):
    assert_close(model.head.variables.encode(expected["pose_mm"]), expected["pose_vector"])


@pytest.mark.parametrize("way", ["float32", "auto", "int8", "straightforward"])
def test_sample_moments(model, expected, way):
    if way == "int8" and not works(Int8Dense):
        pytest.skip("needs an x86 CPU with AVX2")
    image = ["float32", "auto", "int8", "straightforward"].index(way) % 3
    heatmaps, deviation = expected["heatmaps"][image : image + 1].float(), expected["sample_std_mm"][image, 1:]
    torch.manual_seed(0)
    if way == "straightforward":
        poses = Straightforward(model).eval().sample(heatmaps, 1000)[0, :, 1:]
    else:
        poses = model.sample(heatmaps, 1000, precision=way)[0, :, 1:]
    assert ((poses.mean(0) - expected["sample_mean_mm"][image, 1:]).abs() / deviation).max() < 0.15
    assert (poses.std(0) / deviation - 1).abs().max() < 0.1


def test_metrics(expected):
    table = score(expected["metrics/hypotheses"], expected["metrics/truth"])
    for name in ["mpjpe", "pa_mpjpe", "pck", "cps", "symmetry"]:
        np.testing.assert_allclose(table[name], expected[f"metrics/{name}"], atol=1e-3)
