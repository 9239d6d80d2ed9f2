"""`model.sample` on every variant, and on heatmaps as people have them."""

import sys

import numpy as np
import pytest
import torch
from commands import run
from torch.nn.functional import interpolate

import diffpose
from diffpose.candidates import for_joints
from diffpose.config import configure
from diffpose.data.catalogue import Data
from diffpose.evaluation import Scoring, score_model
from diffpose.evaluation.ablations.variants import STUDIES, VARIANTS
from diffpose.model.model import DiffPose
from diffpose.skeleton import MPII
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


@pytest.mark.parametrize("variant", [*STUDIES["components"], "1 without the peak", "96 candidates", "10 steps"])
def test_every_kind_of_variant_trains_all_its_weights_and_samples(demo, variant):
    config = configure("study", "batch_size=4, width=64").change(**VARIANTS[variant])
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
