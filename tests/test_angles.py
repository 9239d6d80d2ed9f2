"""Angles have biomechanics' signs, and are the same in a pose, a track and every table."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from diffpose.angles import ANGLES, joint_angles
from diffpose.geometry import standing_pose, turn
from diffpose.io.tables import is_table_of_people, write_tracks
from diffpose.prediction.export import save
from diffpose.prediction.person import Person
from diffpose.prediction.track import track_from
from diffpose.skeleton import JOINTS, LIMB_JOINTS, mirrored
from diffpose.support.errors import InputError

# OpenSim's axes are x forward, y up and z right. These rows are they in the camera's, for someone who faces it.
OPENSIM_AXES = np.array([[0, 0, -1], [0, -1, 0], [-1, 0, 0]])
DOWN = [0, -400, 0]


def with_right_limb(root, upper, lower):
    pose = standing_pose().numpy()
    joint = JOINTS.index(f"right_{root}")
    pose[joint + 1] = pose[joint] + upper @ OPENSIM_AXES
    pose[joint + 2] = pose[joint + 1] + lower @ OPENSIM_AXES
    return torch.from_numpy(pose)


def named(pose):
    return dict(zip(ANGLES, joint_angles(pose).tolist()))


def noisy(seed, *shape):
    return standing_pose() + 60 * torch.randn(*shape, 17, 3, generator=torch.Generator().manual_seed(seed))


@given(st.floats(-60, 190), st.floats(-60, 30), st.floats(-80, 80), st.floats(30, 165))
def test_a_leg_gives_back_opensims_coordinates(flexion, adduction, rotation, knee):
    hip = Rotation.from_euler("ZXY", [flexion, adduction, rotation], degrees=True)
    shank = hip * Rotation.from_euler("Z", -knee, degrees=True)
    angles = named(with_right_limb("hip", hip.apply(DOWN), shank.apply(DOWN)))
    found = [angles[f"right_{name}"] for name in ("hip", "hip_abduction", "knee")]
    assert found == pytest.approx([flexion, -adduction, knee], abs=0.01)


@pytest.mark.parametrize("bend", [-10, 0, 12, 22, 140])
@pytest.mark.parametrize("lift", [-30, 0, 90, 170])
def test_knees_and_elbows_bend_their_own_ways(bend, lift):
    upper, forward, backward = Rotation.from_euler("Z", [[lift], [lift + bend], [lift - bend]], True).apply(DOWN)
    assert named(with_right_limb("shoulder", upper, forward))["right_elbow"] == pytest.approx(bend, abs=0.01)
    assert named(with_right_limb("hip", upper, backward))["right_knee"] == pytest.approx(bend, abs=0.01)


@pytest.mark.parametrize(("direction", "expected"), [([0, 400, 0], [180, 180]), ([0, 0, 400], [0, 90])])
def test_a_trembling_arm_is_steady_overhead_and_out_sideways(direction, expected):
    for arm in direction + np.random.default_rng(0).uniform(-10, 10, (20, 3)):
        angles = named(with_right_limb("shoulder", arm, arm))
        assert [angles["right_shoulder"], angles["right_shoulder_abduction"]] == pytest.approx(expected, abs=3)


@given(st.integers(0, 2**31))
def test_a_mirror_swaps_the_sides_and_only_the_limbs_count(seed):
    pose = noisy(seed)
    reflected = torch.full_like(pose, torch.nan)
    reflected[LIMB_JOINTS] = (pose[mirrored(JOINTS)] * torch.tensor([-1, 1, 1]))[LIMB_JOINTS]
    expected = joint_angles(pose)[mirrored(ANGLES)]
    expected[ANGLES.index("trunk_side_lean")] *= -1
    assert_close(joint_angles(reflected), expected, atol=0.01, rtol=0)


def test_a_persons_angles_are_their_poses_and_a_handstand_has_a_narrow_interval():
    cloud = turn(standing_pose(), "x", torch.linspace(170, 190, 50).deg2rad())
    person = Person(cloud, torch.zeros(21, 2), torch.ones(21))
    degrees, low, high = person.angles.to_numpy().T
    assert np.allclose(degrees, joint_angles(person.pose), atol=1e-3)
    assert (low <= degrees).all() and (degrees <= high).all() and (high - low).max() < 20


@pytest.fixture
def tracks():
    first = replace(track_from(noisy(0, 300), noisy(1, 4, 300)), identity=1, source="=walk.mp4")
    first = replace(first, up=torch.tensor([0, -0.8, -0.6]), floor=-900.0, contacts=torch.ones(300, 2, dtype=bool))
    second = replace(track_from(noisy(2, 3), noisy(3, 4, 3)), source="=walk.mp4", camera_moved=True)
    return [first, replace(second, frames=torch.tensor([1, 2, 400]))]


def test_tracks_give_the_rows_of_their_people_in_order(tracks, tmp_path):
    people = [person for track in tracks for person in track.people()]
    people.sort(key=lambda person: (person.frame, person.identity))
    for suffix in ("csv", "json", "npz"):
        save(tracks, tmp_path / f"tracks.{suffix}")
        save(people, tmp_path / f"people.{suffix}")
        assert is_table_of_people(tmp_path / f"tracks.{suffix}")

    assert (tmp_path / "tracks.csv").read_bytes() == (tmp_path / "people.csv").read_bytes()
    table = pd.read_csv(tmp_path / "tracks.csv").query("identity == 1")
    assert np.allclose(table[[f"{name}_deg" for name in tracks[0].angles]], tracks[0].angles, atol=1e-3)
    assert np.allclose(
        table[[f"{name}_deg" for name in ANGLES]], joint_angles(tracks[0].poses, tracks[0].up), atol=1e-3
    )

    arrays = dict(np.load(tmp_path / "tracks.npz"))
    for name, values in np.load(tmp_path / "people.npz").items():
        np.testing.assert_array_equal(arrays[name], values)
    assert arrays["camera_moved"][:3].tolist() == [False, True, False] and arrays["floor"][0] == -900

    rows, plain = (json.loads((tmp_path / f"{name}.json").read_text())["people"] for name in ("tracks", "people"))
    assert rows[0] == plain[0] | {"up": [0, -0.8, -0.6], "floor": -900, "contacts": [True] * 2, "camera_moved": False}
    assert rows[1] == plain[1] | {"up": [None] * 3, "floor": None, "contacts": [False] * 2, "camera_moved": True}


def test_no_tracks_give_empty_tables(tmp_path):
    for suffix in ("csv", "json", "npz"):
        write_tracks([], tmp_path / f"nobody.{suffix}")
    assert pd.read_csv(tmp_path / "nobody.csv").empty and np.load(tmp_path / "nobody.npz")["up"].shape == (0, 3)
    assert json.loads((tmp_path / "nobody.json").read_text())["people"] == []


@pytest.mark.parametrize("suffix", ["csv", "PNG", "html", "trc"])
def test_a_track_replaces_a_file_only_when_told_to(tracks, tmp_path, suffix):
    path = tmp_path / f"walk.{suffix}"
    path.write_text("my notes")
    with pytest.raises(InputError, match="exists"):
        tracks[1].save(path)
    assert path.read_text() == "my notes"
    replace(tracks[1], frames=torch.arange(3)).save(path, overwrite=True)
    assert Image.open(path).format == "PNG" if suffix == "PNG" else path.stat().st_size > 1000


def test_what_cannot_be_saved_is_refused(tracks, tmp_path):
    with pytest.raises(InputError, match="Unknown format 'fbx'"):
        tracks[0].save(tmp_path / "walk.fbx")
    with pytest.raises(InputError, match="either people or tracks"):
        save([*tracks[1].people(), tracks[1]], tmp_path / "mixed.csv")
    with pytest.raises(InputError, match="one video"):
        save([tracks[0], replace(tracks[1], source="other.mp4")], tmp_path / "both.html")
    assert not list(tmp_path.iterdir())
