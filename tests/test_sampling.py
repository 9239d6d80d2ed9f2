"""`model.sample` on every variant, and on heatmaps as people have them."""

import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
from commands import run
from torch.nn.functional import interpolate

import diffpose
from diffpose.candidates import for_joints
from diffpose.config import configure
from diffpose.data.catalogue import Data
from diffpose.data.dataset import Request
from diffpose.data.synthetic.prior import demo_motion
from diffpose.data.synthetic.simulated import Simulated
from diffpose.evaluation import Scoring, score_model
from diffpose.evaluation.ablations.variants import STUDIES, VARIANTS
from diffpose.model.heads.denoiser import Denoiser
from diffpose.model.model import DiffPose
from diffpose.skeleton import COCO, MPII
from diffpose.support.errors import InputError
from diffpose.training.trainer import Trainer


@pytest.fixture(scope="module")
def demo():
    return Data("demo").open()


@pytest.fixture(scope="module")
def model():
    return diffpose.load(device="cpu")


@pytest.fixture(scope="module")
def heatmaps(demo, model):
    return for_joints(demo.split("val").read(np.arange(20))[0], MPII, model.joints)


@pytest.mark.parametrize(
    ("preset", "variant"),
    [("study", variant) for variant in [*STUDIES["components"], "1 without the peak", "96 rescaled", "10 steps"]]
    + [(preset, "full") for preset in ("fast", "mdn", "cvae", "normalizing-flow")],
)
def test_every_kind_of_variant_trains_all_its_weights_and_samples(demo, preset, variant):
    config = configure(preset, "batch_size=4, width=64").change(**VARIANTS[variant])
    trainer = Trainer(config, demo, torch.device("cpu"))
    trainer.advance()
    assert all(weight.grad.abs().sum() > 0 for weight in trainer.weights)
    poses = trainer.model.sample(demo.split("val").read(np.arange(2))[0], n=3)
    assert poses.shape == (2, 3, 17, 3) and poses.isfinite().all()


SAME_MAPS = {
    "float64": lambda maps: maps.double().numpy(),
    "float16": lambda maps: maps.half(),
    "bytes": lambda maps: (255 * maps).round().byte(),
    "a negative floor": lambda maps: maps.where(maps > 1e-4, -0.01),
    "127 cells": lambda maps: torch.nn.functional.pad(
        interpolate(maps, 127, mode="bilinear", align_corners=True), (0, 1, 0, 1)
    ),
    "needs gradients": lambda maps: maps.clone().requires_grad_(),
}


@pytest.mark.parametrize("form", SAME_MAPS)
def test_other_forms_of_the_same_maps_give_the_same_poses(model, heatmaps, form):
    expected, found = (model.sample(maps).mean(1) for maps in (heatmaps, SAME_MAPS[form](heatmaps)))
    assert (found - expected).norm(dim=-1).median() < 3


@pytest.mark.parametrize(("value", "cause"), [(0, "no positive"), (-1, "no positive"), (np.nan, "NaN"), (30, "over 4")])
def test_useless_maps_are_refused_with_the_image_and_the_cause(model, heatmaps, value, cause):
    maps = heatmaps.clone()
    maps[7] = value
    with pytest.raises(InputError, match=f"image 7 .*{cause}"):
        model.sample(maps)


def test_maps_that_sum_to_one_and_cocos_narrow_maps_are_read_as_confidences(demo, model):
    coco = Simulated("demo", demo_motion(), "", joints=COCO)
    batch = coco.examples(40, Request(candidates=0), torch.Generator().manual_seed(0))
    maps = batch.observation.heatmaps

    def error(maps, **options):
        return (model.sample(maps, **options).mean(1) - batch.pose).norm(dim=-1).mean()

    usual = error(for_joints(maps, COCO, model.joints))
    assert error(maps, layout="coco17") == usual
    assert error(maps[..., 8:56], layout="coco17") < 1.1 * usual
    assert error(maps / maps.sum((2, 3), keepdim=True), layout="coco17") < 1.05 * usual
    assert (
        error(maps / 25 * 0.5, layout="coco17") > 1.2 * usual
    )  # as faint maps would be read, if they were not rescaled


@pytest.mark.parametrize(("preset", "changes"), [("paper", "width=64"), ("fast", ""), ("fast", "kind=flow")])
def test_a_shorter_chain_calls_the_denoiser_that_often(preset, changes, monkeypatch):
    calls = []
    forward = Denoiser.forward
    monkeypatch.setattr(Denoiser, "forward", lambda self, *given: calls.append(given[1]) or forward(self, *given))
    model, maps = DiffPose(configure(preset, changes)), torch.rand(1, 16, 64, 64)
    assert model.sample(maps, n=2, steps=3).isfinite().all() and len(set(calls)) == len(calls) == 3
    assert torch.equal(model.sample(maps, n=2, steps=model.head.steps), model.sample(maps, n=2))


@pytest.mark.parametrize("preset", ["mdn", "normalizing-flow"])
def test_log_prob_is_the_density_that_sample_draws_from(preset):
    """Importance weights from one untrained model's draws to another's density have a mean of 1."""
    torch.manual_seed(0)
    first = DiffPose(configure(preset, "width=16")).eval()
    condition = torch.randn(1, 1, first.embedding.size)
    first.head.variables = Unchanged()
    second = deepcopy(first.head).requires_grad_(False)
    for weight in second.parameters():
        weight += 0.005 * torch.randn_like(weight)
    with torch.no_grad():
        vectors, size = first.head.noise_shape(1)
        draws = first.head.sample(condition, torch.randn(vectors, 1, 20_000, size))
        log_ratios = second.log_prob(condition, draws) - first.head.log_prob(condition, draws)
    assert log_ratios.mean() < -0.01 and log_ratios.exp().mean().item() == pytest.approx(1, abs=0.03)
    assert first.log_prob(torch.rand(2, 16, 64, 64), torch.rand(2, 5, 17, 3)).shape == (2, 5)


class Unchanged:
    """Pose variables that lose nothing."""

    size = 48

    def encode(self, vectors):
        return vectors if vectors.shape[-1] == 48 else vectors[..., 1:, :].flatten(-2)

    def decode(self, vectors):
        return vectors


def test_sampling_follows_changed_weights_and_leaves_the_global_seed_alone():
    model, maps = DiffPose(configure("fast")), torch.rand(1, 16, 64, 64)
    state, before = torch.get_rng_state(), model.sample(maps)
    assert torch.equal(state, torch.get_rng_state())
    model.load_state_dict(DiffPose(configure("fast")).state_dict())
    assert not torch.allclose(model.sample(maps), before)


def test_tables_say_when_the_detector_is_another(demo):
    summary = score_model(DiffPose(configure("fast"), "hrnet-original"), demo, Scoring("val", 2, 2)).summary
    assert "trained on hrnet-original heatmaps, but these are simulated" in summary["note"][0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_ten_thousand_hypotheses_add_under_500_mb():
    script = """
import re, torch
from diffpose.config import configure
from diffpose.model.model import DiffPose
peak = lambda: int(re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0]) / 1024
model, before = DiffPose(configure("paper", "sampling_steps=2")), peak()
model.sample(torch.rand(1, 16, 64, 64), n=10_000)
print(peak() - before)"""
    assert float(run("python", "-c", script).split()[-1]) < 500
