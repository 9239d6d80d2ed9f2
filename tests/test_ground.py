"""The path, up and the floor, on simulated walks and what goes wrong with them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from diffpose.geometry import standing_pose, to_bones, turn, with_face
from diffpose.io.videos import read_video
from diffpose.prediction.ground.contacts import ANKLES, both
from diffpose.prediction.ground.placing import place_on_ground
from diffpose.prediction.ground.vanishing import read_scene
from diffpose.prediction.ground.walker import simulate_walk
from diffpose.prediction.ground.watch import CameraWatch

PER_FRAME = ("frames", "times", "poses", "spread", "positions", "keypoints", "scores", "contacts")
DOWN = torch.tensor([0.0, 1, 0])


def place(track, *scene):
    """`track` as placed without sight of its truth."""
    hidden = replace(
        track, positions=track.positions * torch.nan, up=track.up * torch.nan, floor=np.nan, contacts=~track.contacts
    )
    return place_on_ground([hidden], *scene)[0]


def up_error(placed, truth):
    return (placed.up @ truth.up).clamp_max(1).acos().rad2deg()


def path_error(placed, truth):
    return (placed.positions - truth.positions).norm(dim=1).mean()


def rows(track, kept):
    return replace(
        track, hypotheses=track.hypotheses[:, kept], **{name: getattr(track, name)[kept] for name in PER_FRAME}
    )


def filmed(track, **changes):
    """`track` with other poses or positions, and the keypoints that go with them."""
    track = replace(track, **changes)
    keypoints = track.intrinsics.pixels(with_face(track.poses) + track.positions[:, None])
    return replace(track, keypoints=keypoints, hypotheses=track.poses[None])


def holding(pose):
    """Someone who keeps `pose` before a level camera."""
    track = simulate_walk(speed=0, pitch=0, roll=0)
    return filmed(track, poses=pose.expand_as(track.poses))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.floats(-180, 180), st.floats(-10, 40), st.floats(-20, 20), st.sampled_from([15, 25, 60]))
def test_any_walk_under_any_camera(heading, pitch, roll, rate):
    truth = simulate_walk(rate=rate, heading=heading, pitch=pitch, roll=roll)
    placed = place(truth)
    assert up_error(placed, truth) < 4
    assert path_error(placed, truth) < 50
    assert abs((placed.positions @ placed.up - placed.floor) - (truth.positions @ truth.up - truth.floor)).mean() < 30
    assert (placed.contacts == truth.contacts).float().mean() > 0.8


def test_gaps_and_a_varying_rate():
    walk = simulate_walk(rate=60)
    truth = rows(walk, [*range(0, 50), *range(50, 90, 3), *range(130, 180, 2)])
    placed = place(truth)
    assert path_error(placed, truth) < 30
    assert (placed.contacts == truth.contacts).float().mean() > 0.8


@pytest.mark.parametrize("length", [1, 2, 3, 5])
def test_a_very_short_track_has_a_path_and_no_floor(length):
    truth = rows(simulate_walk(), slice(length))
    placed = place(truth)
    assert path_error(placed, truth) < 60
    assert placed.up.isfinite().all()
    assert np.isnan(placed.floor)


@pytest.mark.parametrize("heading", [0, 30, 90])
def test_a_treadmill_moves_nobody(heading):
    truth = simulate_walk(treadmill=True, heading=heading)
    placed = place(truth)
    assert path_error(placed, truth) < 20
    assert placed.contacts.float().mean() < 0.05
    assert up_error(placed, truth) < 4


def test_unseen_feet_tell_of_no_floor():
    truth = simulate_walk()
    truth.keypoints[:, ANKLES] = torch.nan
    truth.scores[:, ANKLES] = 0
    placed = place(truth)
    assert np.isnan(placed.floor)
    assert not placed.contacts.any()
    assert path_error(placed, truth) < 40
    torch.testing.assert_close(placed.poses, truth.poses)


def test_without_intrinsics_there_are_still_contacts_and_up():
    truth = simulate_walk()
    placed = place(replace(truth, intrinsics=None))
    assert placed.positions.isnan().all()
    assert np.isnan(placed.floor)
    assert (placed.contacts == truth.contacts).float().mean() > 0.8
    assert up_error(placed, truth) < 4


def hanging():
    pose = standing_pose()
    pose[both("elbow")] = pose[both("shoulder")] - 282 * DOWN
    pose[both("wrist")] = pose[both("elbow")] - 248 * DOWN
    return pose


def sitting():
    pose = standing_pose()
    pose[both("knee")] = pose[both("hip")] + torch.tensor([0, 0, -450])
    pose[ANKLES] = pose[both("knee")] + 450 * DOWN
    return pose


def lying():
    return turn(standing_pose(), "z", torch.tensor(torch.pi / 2))


@pytest.mark.parametrize("pose", [hanging, sitting, lying])
def test_only_standing_tells_of_a_floor(pose):
    truth = holding(pose())
    placed = place(truth)
    assert np.isnan(placed.floor)
    assert up_error(placed, truth) < 4


def test_a_bowed_trunk_does_not_tilt_up():
    pose = standing_pose()
    legs = both("hip") + both("knee") + ANKLES
    bowed = turn(pose, "x", torch.tensor(45.0).deg2rad())
    bowed[legs] = turn(pose[legs], "x", torch.tensor(-4.0).deg2rad())  # the hips go back, to keep the balance
    truth = holding(turn(bowed, "y", torch.tensor(torch.pi / 2)))
    assert up_error(place(truth), truth) < 3


def test_a_jump_onto_a_box_keeps_its_height_and_the_floor():
    still = holding(standing_pose())
    flight = (still.times.float() - 1).clamp(0, 0.5)
    height = 3250 * flight - 4900 * flight**2  # lands at 400 mm
    truth = filmed(still, positions=still.positions + torch.stack([1200 * flight, -height, 0 * flight], 1))
    placed = place(truth)
    assert (placed.positions - truth.positions).norm(dim=1).max() < 80
    assert abs(placed.positions[0] @ placed.up - placed.floor - 975) < 30
    assert not placed.contacts[32:43].any()
    assert placed.contacts[50:].all()


def test_stairs_are_no_tilted_floor():
    walk = simulate_walk(heading=0)
    forward = torch.nn.functional.normalize(walk.positions[-1] - walk.positions[0], dim=0)
    climb = torch.eye(3) + 0.35 * torch.outer(forward, walk.up)  # 170 mm a step
    middle = walk.positions.mean(0)
    truth = filmed(walk, poses=walk.poses @ climb, positions=middle + (walk.positions - middle) @ climb)
    assert up_error(place(truth), truth) < 5  # they rise by 19°


def test_people_share_up_and_keep_their_own_floor():
    walk = simulate_walk()
    taken_for_taller = replace(walk, poses=1.1 * walk.poses, hypotheses=1.1 * walk.hypotheses)
    first, second = place_on_ground([walk, taken_for_taller])
    assert first.up.equal(second.up)
    assert second.floor / first.floor == pytest.approx(1.1, abs=0.01)
    assert place_on_ground([]) == []


def test_hypotheses_swing_with_the_legs_and_keep_their_knees():
    walk = simulate_walk()
    rocking = turn(walk.poses, "x", 0.1 * (7 * walk.times.float()).sin())
    given_track = replace(walk, poses=rocking, hypotheses=torch.stack([rocking, 1.1 * rocking]))
    placed = place(given_track)
    assert (placed.poses - rocking).abs().max() > 20
    assert given_track.hypotheses[0].equal(rocking)
    torch.testing.assert_close(placed.hypotheses[1], 1.1 * placed.poses, atol=0.01, rtol=0)
    for lengths in (to_bones, lambda poses: poses[:, ANKLES] - poses[:, both("hip")]):
        torch.testing.assert_close(lengths(placed.poses).norm(dim=-1), lengths(rocking).norm(dim=-1))


def test_placing_in_place_gives_the_same_hypotheses_without_a_copy():
    walk = simulate_walk()
    rocking = turn(walk.poses, "x", 0.1 * (7 * walk.times.float()).sin())
    given_track = replace(walk, poses=rocking, hypotheses=torch.stack([rocking, 1.1 * rocking]))
    [copied] = place_on_ground([given_track])
    [placed] = place_on_ground([given_track], in_place=True)
    assert placed.hypotheses is given_track.hypotheses
    assert placed.hypotheses.equal(copied.hypotheses)


def tiled_floor(track):
    """A drawing of square tiles on the floor of `track`."""
    across = torch.nn.functional.normalize(torch.linalg.cross(track.up, torch.tensor([1.0, 0, 1])), dim=0)
    along = torch.linalg.cross(across, track.up)
    picture = Image.new("RGB", (1440, 2560))
    for row in range(-12, 13):
        for column in range(-12, 13):
            corners = 600 * (torch.tensor([[0, 0], [0, 0.8], [0.8, 0.8], [0.8, 0]]) + torch.tensor([row, column]))
            points = corners @ torch.stack([across, along]) + track.floor * track.up
            if points[:, 2].min() > 500:
                ImageDraw.Draw(picture).polygon((2 * track.intrinsics.pixels(points)).ravel().tolist(), "white")
    return np.array(picture.reduce(2))


def test_the_scene_corrects_a_guessed_lens():
    truth = simulate_walk(heading=0, pitch=20)
    watch = CameraWatch()
    watch.see(tiled_floor(truth), 0, [truth.keypoints[0]])
    guessed = replace(truth, intrinsics=truth.intrinsics._replace(fx=1100, fy=1100))

    as_given = place(guessed, watch.lines())
    assert as_given.intrinsics == guessed.intrinsics
    assert path_error(as_given, truth) > 500

    refined = place(guessed, watch.lines(), 0.3)
    assert refined.intrinsics.fx == pytest.approx(900, rel=0.03)
    assert path_error(refined, truth) < 150


def test_a_real_room_is_fixed_until_it_is_panned(shared):
    clip = shared / "footage/val/parkour-kv01_PKFC.mp4"
    fixed = CameraWatch()
    panned = CameraWatch()
    for frame in read_video(clip):
        fixed.see(frame.image, frame.time, [])
        panned.see(frame.image[:, frame.number :][:, :600], frame.time, [])
    assert not fixed.moved
    assert panned.moved
    assert panned.lines() is None

    guessed = simulate_walk().intrinsics._replace(fx=690, fy=690, cx=360, cy=288)
    true_focal_length = np.load(clip.with_suffix(".npz"))["intrinsics"][0]
    assert read_scene(fixed.lines(), guessed, 0.3).intrinsics.fx == pytest.approx(true_focal_length, rel=0.1)


def test_a_detectors_slips_break_no_footfall():
    truth = simulate_walk()
    truth.keypoints[5::9, ANKLES] = truth.keypoints[5::9, ANKLES[::-1]]
    assert (place(truth).contacts == truth.contacts).float().mean() > 0.85


def test_intrinsics_that_are_nan_give_no_path():
    walk = simulate_walk()
    placed = place(replace(walk, intrinsics=walk.intrinsics._replace(fx=np.nan, fy=np.nan)))
    assert placed.positions.isnan().all()
    assert up_error(placed, walk) < 4
