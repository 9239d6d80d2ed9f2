"""The validation and test examples are frozen as version 1. If one of these fails, every stored result has changed."""

import numpy as np
import pytest
import torch

from diffpose.data.catalogue import Data
from diffpose.data.dataset import spread_rows
from diffpose.data.synthetic.simulated import VERSION

# The fingerprint, and for val and test: frames, ambiguous frames, and checksums of heatmaps and poses.
FROZEN = {
    "demo": ("v1-7b041084b407", (1000, 121, [155.01, 545.63]), (2000, 278, [169.55, 450.86])),
    "cmu": ("v1-2e42ee0a0683", (4696, 548, [-79.57, 505.42]), (6256, 735, [13.66, 70.86])),
}


def checksums(split):
    heatmaps, poses = split.read(spread_rows(np.arange(len(split.table)), 200))
    weights = [np.random.RandomState(0).standard_normal(part.shape) for part in (heatmaps, poses)]
    return [float((part.numpy() * weight).sum()) for part, weight in zip((heatmaps, poses / 100), weights)]


def check(dataset):
    fingerprint, *splits = FROZEN[dataset.name]
    assert VERSION == 1 and dataset.fingerprint == fingerprint
    for name, (frames, ambiguous, sums) in zip(("val", "test"), splits):
        split = dataset.split(name)
        assert [len(protocol.rows) for protocol in split.protocols()] == pytest.approx([frames, ambiguous], abs=1)
        assert checksums(split) == pytest.approx(sums, abs=0.1)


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
