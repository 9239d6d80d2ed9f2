"""The validation and test examples are frozen as version 1. If one of these fails, every stored result has changed."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from diffpose.data.catalogue import Data
from diffpose.data.dataset import Request, spread_rows
from diffpose.data.mixture import blazepose_examples
from diffpose.data.synthetic.keypoints import simulate_keypoints
from diffpose.data.synthetic.random import fresh_random
from diffpose.data.synthetic.simulated import VERSION
from diffpose.data.synthetic.wide import wide_scene


class Frozen(NamedTuple):
    frames: int
    ambiguous: int
    heatmap_checksum: float
    pose_checksum: float


FINGERPRINTS = {"demo": "v1-7b041084b407", "cmu": "v1-2e42ee0a0683"}
SPLITS = {
    "demo": {"val": Frozen(1000, 121, 155.01, 545.63), "test": Frozen(2000, 278, 169.55, 450.86)},
    "cmu": {"val": Frozen(4696, 548, -79.57, 505.42), "test": Frozen(6256, 735, 13.66, 70.86)},
}


def checksum(values):
    weights = np.random.RandomState(0).standard_normal(values.shape)
    return float((values.numpy() * weights).sum())


def check(dataset):
    assert VERSION == 1
    assert dataset.fingerprint == FINGERPRINTS[dataset.name]
    for name, frozen in SPLITS[dataset.name].items():
        split = dataset.split(name)
        sizes = [len(protocol.rows) for protocol in split.protocols()]
        assert sizes == pytest.approx([frozen.frames, frozen.ambiguous], abs=1)
        heatmaps, poses = split.read(spread_rows(np.arange(len(split.table)), 200))
        assert checksum(heatmaps) == pytest.approx(frozen.heatmap_checksum, abs=0.1)
        assert checksum(poses / 100) == pytest.approx(frozen.pose_checksum, abs=0.1)


def test_demo_is_frozen():
    check(Data("demo").open())


def test_cmu_is_frozen(shared):
    check(Data("cmu", shared / "mocap/cmu-asfamc.zip").open())


def test_an_example_depends_on_neither_seed_nor_batch():
    split = Data("demo").open().split("test")
    together = split.read(np.array([7, 3, 1500]))
    torch.manual_seed(5)
    for whole, alone in zip(together, split.read(np.array([3]))):
        torch.testing.assert_close(whole[1:2], alone, atol=1e-3, rtol=0)


def simulate_everything():
    dataset = Data("demo").open()
    generator = torch.Generator().manual_seed(0)
    observation, pose = dataset.examples(20, Request(), generator)
    random = fresh_random(20, generator)
    keypoints = simulate_keypoints(wide_scene(dataset.library, random), random)
    val = dataset.split("val")
    blazepose = blazepose_examples(wide_scene(dataset.library, random), random, 8).observation.tensors()
    return [observation.candidates, pose, keypoints, blazepose, val.read(np.arange(5)), val.ambiguous]


def test_the_default_dtype_changes_nothing():
    usual = simulate_everything()
    torch.set_default_dtype(torch.float64)
    try:
        with_float64 = simulate_everything()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(with_float64, usual, atol=0, rtol=0)
