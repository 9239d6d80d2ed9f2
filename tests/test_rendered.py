"""Drawn mannequins, the shards of what the detector saw in them, and the data set that reads those."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

from diffpose.data.dataset import Request
from diffpose.data.mannequin import draw_mannequin
from diffpose.data.mixture import Mixture
from diffpose.data.mocap.clips import cmu_clips
from diffpose.data.rendering.appearance import STYLES
from diffpose.data.rendering.examples import load_rendered, render
from diffpose.data.rendering.shards import pack_heatmaps, unpack_candidates
from diffpose.data.synthetic.prior import demo_motion
from diffpose.data.synthetic.scenes import Scene
from diffpose.geometry import standing_pose, turn, with_face
from diffpose.skeleton import COCO, JOINTS, SOURCES, UNION, indices
from diffpose.support.errors import InputError

RELEASED = Path(__file__).parent / "fixtures/rendered-v1"  # three standing mannequins, rendered by 0.1.0
PELVIS = torch.tensor([0.0, 0, 6000])


def scenes(count, generator):
    yaw, roll = (2 * torch.rand(2, count, generator=generator) - 1) * torch.tensor([[1], [torch.pi]])
    return Scene(turn(turn(standing_pose(), "y", yaw), "z", roll), PELVIS.expand(count, 3), torch.arange(count))


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr("diffpose.data.rendering.examples.SHARD_SIZE", 3)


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
    with pytest.raises(InputError, match="at least one of: casual"):
        render(tmp_path, scenes, 1, [])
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


@given(cells=st.dictionaries(st.tuples(st.integers(0, 63), st.integers(0, 63)), st.floats(0.01, 1), min_size=1))
def test_packed_candidates_are_cells_of_their_map(cells):
    heatmap = torch.zeros(64, 64)
    for cell, value in cells.items():
        heatmap[cell] = value
    xy, value = unpack_candidates(pack_heatmaps(heatmap[None], torch.Generator().manual_seed(0))[None])
    x, y = xy[0, 0].long().T
    assert heatmap[y, x].min() > 0 and heatmap[y[0], x[0]] == heatmap.max()
    torch.testing.assert_close(value[0, 0], heatmap[y, x], atol=1 / 60, rtol=0)


def test_examples_of_the_release_open_unchanged():
    examples = load_rendered(RELEASED)
    shoulder = COCO.index("left_shoulder")
    assert examples.candidates.xy[1, shoulder, :4].tolist() == [[39, 18], [39, 18], [39, 18], [39, 19]]
    assert examples.candidates.value[1, shoulder, :4].tolist() == pytest.approx([0.877, 0.877, 0.877, 0.8476], abs=1e-4)
    assert examples.pose[1, JOINTS.index("head")].tolist() == [-70, -684, 1]
    assert examples.guess[1, JOINTS.index("head")].tolist() == [-83, -677, -239]
    assert examples.angle.tolist() == pytest.approx([0.0386, 1.202, 2.1599], abs=1e-4)
    assert examples.clarity.tolist() == pytest.approx([0.8788, 0.76, 0.7736], abs=1e-4)
    assert examples.kind.tolist() == [0, 1, 2] and examples.found.all()


def test_examples_of_the_release_can_be_extended(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "rendered")
    render(folder, scenes, 4, threads=1)
    examples = load_rendered(folder)
    assert len(examples.pose) == 4 and torch.equal(examples.pose[:3], load_rendered(RELEASED).pose)


@pytest.fixture
def library(monkeypatch):
    """Poses of the demo prior, which stand in for the wide data set's motion capture."""
    motion = demo_motion()
    poses = motion["train"].directions[:500].clone()
    monkeypatch.setattr("diffpose.data.mixture.cmu_motion", lambda source: motion)
    monkeypatch.setattr("diffpose.data.mixture.wide_library", lambda root, split: poses)
    return poses


@pytest.fixture
def wide_folder(tmp_path, library):
    for split in ("train", "val"):
        shutil.copytree(RELEASED, tmp_path / "data/rendered" / split)
    return tmp_path / "data"


def open_wide(folder):
    return Mixture(folder, variety=1, rendered_share=0.3)


def rewrite_shard(folder, changed_field=None):
    """Save a folder's shard again, uncompressed, and perhaps with one number changed."""
    path = folder / "shard-00000.npz"
    with np.load(path) as shard:
        arrays = dict(shard)
    if changed_field:
        arrays[changed_field].flat[-1] += 1
    np.savez(path, **arrays)


@pytest.mark.parametrize(
    ("split", "field"), [("train", "candidates"), ("train", "pose"), ("train", "guess"), ("val", "guess")]
)
def test_the_fingerprint_tells_as_many_other_examples_apart(wide_folder, split, field):
    before = open_wide(wide_folder).fingerprint
    rewrite_shard(wide_folder / "rendered" / split, field)
    assert open_wide(wide_folder).fingerprint != before


def test_the_fingerprint_tells_as_many_other_poses_apart(wide_folder, library):
    before = open_wide(wide_folder).fingerprint
    library[7] = library[8]
    assert open_wide(wide_folder).fingerprint != before


def test_the_fingerprint_survives_a_move_and_rounding_errors(wide_folder, library):
    before = open_wide(wide_folder).fingerprint
    moved = wide_folder.rename(wide_folder.with_name("moved"))
    rewrite_shard(moved / "rendered/train")
    library += 1e-7 * torch.randn(library.shape, generator=torch.Generator().manual_seed(0))
    assert open_wide(moved).fingerprint == before


def test_missing_validation_examples_are_refused_before_training(wide_folder):
    shutil.rmtree(wide_folder / "rendered/val")
    with pytest.raises(InputError, match="val: holds no rendered examples"):
        open_wide(wide_folder)


def test_a_batch_mixes_the_three_sources(wide_folder):
    wide = open_wide(wide_folder)
    seen, pose = wide.examples(100, Request(candidates=8), torch.Generator().manual_seed(0))
    assert seen.xy.shape == (100, len(UNION), 8, 2)
    counts = dict(zip(SOURCES, seen.source.bincount().tolist()))
    assert counts == {"blazepose": 58, "simulated": 20, "keypoints": 22}
    guessed = seen.guess.flatten(1).any(1)
    assert (seen.source[guessed] == SOURCES.index("blazepose")).all()
    assert (seen.guess - pose)[guessed].norm(dim=-1).mean(1).quantile(0.75) < 250  # shuffled together with their poses
    assert list(wide.calibration_sets()) == list(SOURCES)


def test_a_run_that_trained_on_the_benchmarks_test_clips_is_not_scored_on_wide(wide_folder, monkeypatch):
    monkeypatch.setattr("diffpose.data.mocap.datasets.cmu_motion", lambda source: demo_motion())
    wide = open_wide(wide_folder)
    assert wide.held_out_from([wide.record()]) is wide
    test_clip = cmu_clips().query("split == 'test'")["key"].iloc[0]
    record = {"name": "mocap", "clips": {"train": {"walk": test_clip}, "val": {}, "test": {}}}
    with pytest.raises(InputError, match="trained on 1 of cmu's validation and test clips"):
        wide.held_out_from([record])
