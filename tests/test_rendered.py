"""Drawn mannequins, and the shards of what the detector saw in them."""

import json

import numpy as np
import pytest
import torch
from filelock import FileLock

from diffpose.data.mannequin import draw_mannequin
from diffpose.data.rendering.body_mesh import STYLES
from diffpose.data.rendering.examples import load_rendered, render
from diffpose.data.synthetic.scenes import Scene
from diffpose.geometry import standing_pose, turn, with_face
from diffpose.skeleton import COCO, UNION, indices
from diffpose.support.errors import InputError

PELVIS = torch.tensor([0.0, 0, 6000])


def scenes(count, generator):
    yaw, roll = (2 * torch.rand(2, count, generator=generator) - 1) * torch.tensor([[1], [torch.pi]])
    return Scene(turn(turn(standing_pose(), "y", yaw), "z", roll), PELVIS.expand(count, 3), torch.arange(count))


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr("diffpose.data.rendering.examples.SHARD", 3)


@pytest.mark.parametrize("style", STYLES)
def test_a_picture_follows_from_its_seed(style):
    first, again, other = (draw_mannequin(standing_pose(), PELVIS, seed, style) for seed in (5, 5, 6))
    assert all(map(np.array_equal, first, again)) and not np.array_equal(first.image, other.image)


def test_some_joints_are_occluded_and_some_cut_off():
    pictures = [draw_mannequin(standing_pose(), PELVIS, seed) for seed in range(40)]
    assert 0.01 < np.mean([picture.occluded for picture in pictures]) < 0.25
    assert 0.01 < np.mean([picture.outside for picture in pictures]) < 0.25


def test_candidates_and_truth_share_the_crops_axes(tmp_path):
    render(tmp_path, scenes, 18, threads=1)
    examples = load_rendered(tmp_path)
    assert examples.candidates.xy.shape == (18, 17, 32, 2) and examples.angle.abs().max() > 2
    assert (examples.candidates.value[..., :1] >= examples.candidates.value).all()
    truth, peaks = with_face(examples.pose)[:, indices(COCO, UNION), :2], examples.candidates.xy[:, :, 0]
    truth, peaks = ((points - points.mean(1, keepdim=True)).flatten(1) for points in (truth, peaks))
    assert torch.cosine_similarity(truth, peaks).median() > 0.9
    assert (examples.guess - examples.pose).norm(dim=-1).mean(1).median() < 250


def test_resuming_gives_what_one_run_gives(tmp_path):
    render(tmp_path / "once", scenes, 7, threads=1)
    render(tmp_path / "twice", scenes, 4, threads=1)
    kept = (tmp_path / "twice/shard-00000.npz").stat().st_mtime_ns
    (tmp_path / "twice/.partial-1.npz").write_bytes(b"left by a crash")
    assert len(load_rendered(tmp_path / "twice").pose) == 4
    render(tmp_path / "twice", scenes, 7, threads=1)
    torch.testing.assert_close(load_rendered(tmp_path / "twice"), load_rendered(tmp_path / "once"), rtol=0, atol=0)
    assert (tmp_path / "twice/shard-00000.npz").stat().st_mtime_ns == kept


def test_refusals(tmp_path):
    with pytest.raises(InputError, match="holds no rendered examples"):
        load_rendered(tmp_path)
    with pytest.raises(InputError, match="Did you mean 'casual'"):
        render(tmp_path, scenes, 1, ["casul"])
    render(tmp_path, scenes, 1, threads=1)
    with pytest.raises(InputError, match="Choose another folder"):
        render(tmp_path, scenes, 2, seed=1)
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another process"):
        render(tmp_path, scenes, 2)

    shard = tmp_path / "shard-00000.npz"
    shard.write_bytes(shard.read_bytes()[:-50])
    with pytest.raises(InputError, match="shard-00000.npz: cannot be read"):
        load_rendered(tmp_path)
    np.savez(shard, recipe=json.dumps({"format": 99}))
    with pytest.raises(InputError, match="has format 99"):
        load_rendered(tmp_path)
