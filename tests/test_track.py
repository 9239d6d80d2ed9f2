"""`track`, `predict` and `stream` on sequences, with the shipped model. Nearly all the motion is simulated."""

import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import count, islice

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from motion_fixtures import LENS, keypoints_of, walk, write_openpose
from PIL import Image
from skimage import data
from video_fixtures import film

import diffpose
from diffpose.geometry import standing_pose, stature, to_bones, turn, with_face
from diffpose.prediction.export import save
from diffpose.prediction.ground.walker import simulate_walk
from diffpose.prediction.motion.clips import gather
from diffpose.prediction.motion.evidence import Keyframe
from diffpose.prediction.motion.identities import KeypointTracker
from diffpose.prediction.motion.moments import Moment
from diffpose.prediction.motion.streaming import stream_motion
from diffpose.prediction.motion.swaps import repair_swaps
from diffpose.prediction.person import Person
from diffpose.prediction.request import MotionOptions
from diffpose.skeleton import COCO, JOINTS, LIMB_JOINTS, mirrored
from diffpose.support.errors import InputError

OPTIONS = {"n": 8, "fps": 30, "intrinsics": LENS}
TRUTH, KEYPOINTS = walk(2)
SHORT = KEYPOINTS[:12]
PHOTO = data.astronaut()[::4, ::4].copy()
BOX = [5, 4, 91, 127]
few = settings(max_examples=8, phases=[Phase.generate])


def track(source, **options):
    return diffpose.track(source, **OPTIONS | options)


def streamed(source, **options):
    return [person for frame in diffpose.stream(source, **OPTIONS | options) for person in frame.people]


def poses_of(people):
    return torch.stack([person.pose for person in people])


def distances(poses, others):
    """The limb joints' mean distance in each frame, in millimetres."""
    return (poses - others)[:, LIMB_JOINTS].norm(dim=-1).mean(1)


def assert_sound(found):
    """Everything is a number, and each hypothesis has one body."""
    assert all(values.isfinite().all() for values in (found.poses, found.hypotheses, found.spread))
    assert np.isfinite(found.angles.to_numpy()).all() and np.isfinite(found.summary().to_numpy()).all()
    lengths = to_bones(torch.cat([found.poses[None], found.hypotheses])).norm(dim=-1)
    assert (lengths - lengths[:, :1]).abs().max() < 0.01


@pytest.fixture(scope="module")
def walked():
    (found,) = track(KEYPOINTS)
    return found


def test_a_walk_gives_its_poses_path_and_up(walked):
    assert_sound(walked)
    assert walked.hypotheses.shape == (8, 60, 17, 3) and walked.source == ""
    assert distances(walked.poses, TRUTH.poses).mean() < 80
    assert (walked.positions[-1] - walked.positions[0]).norm() == pytest.approx(900 * 59 / 30, rel=0.15)
    assert (walked.up @ TRUTH.up).acos().rad2deg() < 8 and walked.contacts.any(0).all()


def test_predict_gives_exactly_the_tracks_results(walked):
    people = diffpose.predict(KEYPOINTS, **OPTIONS)
    assert [person.time for person in people] == walked.times.tolist()
    for name, expected in {"pose": walked.poses, "spread": walked.spread, "position": walked.positions}.items():
        assert torch.equal(torch.stack([getattr(person, name) for person in people]), expected)


def test_a_stream_gives_nearly_the_same_without_jumps(walked):
    people = streamed(KEYPOINTS)
    poses = poses_of(people)
    assert torch.stack([person.position for person in people]).diff(n=2, dim=0).norm(dim=1).max() < 15
    assert distances(poses, walked.poses).mean() < 30
    assert distances(poses.diff(dim=0), walked.poses.diff(dim=0)).max() < 20


def test_a_height_sets_the_size_and_the_distance():
    (adult,), (child,) = track(SHORT, height=1.8), track(SHORT, height=0.9)
    assert stature(adult.poses).mean() == pytest.approx(1800, rel=0.01)
    assert torch.allclose(child.positions, adult.positions / 2, rtol=0.03, atol=15)


def test_a_range_keeps_numbers_and_times_and_an_empty_one_is_refused():
    (part,) = track(KEYPOINTS, start=0.5, end=0.7)
    assert part.frames.tolist() == list(range(15, 21)) and part.times[0] == 0.5
    with pytest.raises(InputError, match="from 0 to 1.96"):
        track(KEYPOINTS, start=5)


@pytest.mark.parametrize("frames", [1, 2, 3, 12])
@pytest.mark.parametrize("options", [{"n": 1}, {"smoothing": 0}, {"smoothing": 10}, {"fps": 1}, {"fps": 240}], ids=str)
def test_extremes(frames, options):
    (found,) = track(KEYPOINTS[:frames], **options)
    assert len(found) == len(streamed(KEYPOINTS[:frames], lag=0, **options)) == frames
    assert_sound(found)
    assert found.positions.isfinite().all()


def test_without_a_camera_or_legs():
    legless = SHORT.copy()
    legless[:, 13:] = np.nan
    (whole,), (half,) = track(SHORT, intrinsics=None), track(legless, intrinsics=None)
    assert_sound(half)
    assert whole.positions.isnan().all() and not half.contacts.any()
    assert half.spread[:, 3].mean() > whole.spread[:, 3].mean()


@pytest.mark.parametrize(
    "convert",
    [
        torch.tensor,
        np.ndarray.tolist,
        lambda points: tuple(torch.tensor(points, requires_grad=True)),
        lambda points: points[:, None],
        lambda points: points.reshape(len(points), -1),
        lambda points: np.ma.masked_invalid(points),
        lambda points: [None if np.isnan(frame).all() else frame for frame in points],
        lambda points: [frame[None][np.isfinite(frame[None, 0, 0])] for frame in points],
    ],
)
def test_keypoints_may_come_in_any_container_and_lost_frames_are_no_fault(convert, capsys):
    points = SHORT.copy()
    points[[0, 5, 6]] = np.nan
    (expected,), (found,) = track(points), track(convert(points))
    assert found.frames.tolist() == list(range(1, 12)) and torch.equal(found.poses, expected.poses)
    assert "left out" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (SHORT, {"fps": None}, "frame rate"),
        (SHORT, {"boxes": BOX}, "boxes are for"),
        ([SHORT[0], SHORT[1, :16]], {}, "different numbers of keypoints"),
        (iter(SHORT / 1280), {}, "one array or list"),
        (PHOTO, {}, "single photo"),
        ("missing.json", {}, "no such file"),
        (5, {}, "Give a video"),
    ],
)
def test_bad_sequences_are_refused(source, options, message):
    with pytest.raises(InputError, match=message):
        track(source, **options)


def test_keypoints_need_a_rate_and_motion_files_a_track(home):
    with pytest.raises(InputError, match="frame rate"):
        diffpose.predict(SHORT)
    with pytest.raises(InputError, match="diffpose.track"):
        save(diffpose.predict(SHORT, **OPTIONS), home / "walk.bvh")


@pytest.mark.parametrize("fps", [Fraction(30000, 1001), np.float32(29.97), 100_000])
def test_any_rate_gives_double_times(fps):
    (found,) = track(KEYPOINTS, fps=fps)
    assert found.times.dtype == torch.float64 and found.poses.isfinite().all()


def test_nobody(capsys):
    assert track(SHORT * np.nan) == diffpose.predict(SHORT * np.nan, **OPTIONS) == []
    assert capsys.readouterr().err.count("No person found") == 2


def test_shuffled_people_stay_apart_and_the_main_one_is_the_larger():
    random = np.random.default_rng(0)
    frames = [random.permutation([near, near / 2 + (400, 0)][: 1 + (number > 2)]) for number, near in enumerate(SHORT)]
    near, far = track(frames)
    assert (len(near), len(far)) == (12, 9) and far.positions[:, 2].min() > 1.5 * near.positions[:, 2].max()
    assert [found.identity for found in track(frames, main_only=True)] == [near.identity]
    assert {person.identity for person in streamed(frames, main_only=True)} == {near.identity}


def test_a_stray_detection_does_not_take_over_its_neighbours_track():
    random = np.random.default_rng(0)
    body = with_face(standing_pose())[:, :2].numpy() / 5
    tracker = KeypointTracker()
    tracker.step(np.stack([body, body + (30, 0)]), 0)
    later = {tracker.step(body + random.normal(0, 5, (1, 21, 2)), frame / 30)[0] for frame in range(1, 90)}
    assert later == {0}


@pytest.mark.parametrize(("absence", "lengths"), [(0.3, [15]), (2, [12]), (4, [6, 6])])
def test_someone_who_leaves_and_returns(absence, lengths):
    frames = [*SHORT[:6], *[None] * round(10 * absence), *SHORT[6:]]
    found = track(frames, fps=10)
    assert [len(each) for each in found] == lengths and len(streamed(frames, fps=10)) == sum(lengths)
    assert_sound(found[0])


def test_files_as_a_folder_or_a_list_give_what_the_array_does(home):
    folder = write_openpose(home / "walk", [[] if number == 4 else [each] for number, each in enumerate(SHORT)])
    (expected,) = track([None if number == 4 else np.c_[each, [0.9] * 17] for number, each in enumerate(SHORT)])
    for source in (folder, sorted(folder.iterdir())):
        assert torch.equal(track(source)[0].poses, expected.poses)
        assert torch.equal(poses_of(diffpose.predict(source, **OPTIONS)), expected.poses)
    write_openpose(folder, SHORT[:, None], name="other")
    with pytest.raises(InputError, match="one sequence at a time"):
        track(folder)


@pytest.mark.parametrize(
    ("name", "people"), [("gaps-mmpose.json", 1), ("gaps-openpose", 1), ("gaps-alphapose-tracked.json", 2)]
)
def test_ordinary_files_have_their_gaps_bridged(shared, name, people):
    found = track(shared / "inputs" / name, intrinsics=None)
    assert [each.frames.tolist() for each in found] == [[1, 2, 3, 4, 5, 6]] * people


@pytest.mark.parametrize("name", ["ultralytics.json", "named-points.json", "deeplabcut.csv", "points.npy"])
def test_ordinary_files_of_one_frame_give_one_pose(shared, name):
    (expected,), (found,) = track(shared / "inputs/clean.json"), track(shared / "inputs" / name)
    assert len(found) == 1 and distances(found.poses, expected.poses) < 20


def test_pickles_threads_and_the_default_type_change_nothing():
    (expected,) = track(SHORT)
    with ThreadPoolExecutor(3) as pool:
        others = [found for (found,) in pool.map(track, [SHORT] * 3)]
    torch.set_default_dtype(torch.float64)
    try:
        others += track(SHORT)
        assert_sound(others[-1])
        assert track(SHORT, intrinsics=None)[0].positions.dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)
    for found in (*others, pickle.loads(pickle.dumps(expected))):
        torch.testing.assert_close(found.hypotheses, expected.hypotheses, rtol=0, atol=1)
        torch.testing.assert_close(found.positions, expected.positions, rtol=0, atol=1)


@few
@given(st.integers(0, 10**4), st.sampled_from([3, 14]))
def test_a_shift_of_time_changes_no_pose(shift, gap):
    frames = [*KEYPOINTS[:5], *[None] * gap, *KEYPOINTS[5 + gap : 10 + gap]]
    (expected,), (found,) = track(frames), track([None] * shift + frames)
    assert found.frames.tolist() == list(range(shift, shift + len(frames)))
    assert (found.poses - expected.poses).abs().max() < 0.5 and torch.equal(found.scores, expected.scores)


@pytest.mark.parametrize("rate", [15, 60, 120])
def test_the_frame_rate_changes_little(walked, rate):
    (found,) = track(walk(2, rate)[1], fps=rate)
    assert distances(found.poses[:: rate // 15], walked.poses[::2]).mean() < 25


@few
@given(st.integers(1, 48), st.integers(1, 10), st.sampled_from([("knee", "ankle"), ("elbow", "wrist"), ("",)]))
def test_any_short_swap_among_keypoints_is_repaired(walked, first, length, parts):
    order = [other if COCO[joint].endswith(parts) else joint for joint, other in enumerate(mirrored(COCO))]
    swapped = KEYPOINTS.copy()
    swapped[first : first + length] = swapped[first : first + length, order]
    (found,) = track(swapped)
    assert_sound(found)
    assert distances(found.poses, walked.poses).max() < 5


@given(st.integers(0, 180), st.sampled_from([5, 15, 30, 120]))
def test_keypoints_without_swaps_are_left_alone(heading, rate):
    truth = simulate_walk(1.5, rate, heading=heading)
    points = truth.keypoints.numpy()
    assert np.array_equal(repair_swaps(truth.times.numpy(), points, truth.scores.numpy())[0], points)


@given(st.integers(1, 44), st.integers(1, 15), st.integers(0, 45))
def test_any_short_flip_of_the_hypotheses_is_repaired(first, length, heading):
    truth = simulate_walk(2, heading=heading, pitch=0, roll=0)
    seen = truth.poses.clone()
    seen[first : first + length] = seen[first : first + length, mirrored(JOINTS)] * torch.tensor([1, 1, -1])
    subjects = {}
    for number, (pose, time) in enumerate(zip(seen, truth.times.tolist())):
        person = Person(pose.expand(2, 17, 3), truth.keypoints[number], truth.scores[number], time=time)
        gather(subjects, Moment(number, time, [person]))
    found = subjects[0].track(truth.frames.numpy(), truth.times.numpy(), smoothing=0.1)
    assert distances(found.poses, truth.poses).max() < 60


@few
@given(st.floats(0.5, 1.5), st.sampled_from([-1, 1]), st.sampled_from([0, torch.pi]))
def test_a_real_half_turn_is_kept(seconds, direction, first):
    progress = ((torch.arange(60) / 30 - 1) / seconds + 0.5).clamp(0, 1)
    truth = turn(standing_pose(), "y", first + direction * torch.pi * progress)
    (found,) = track(keypoints_of(truth))
    assert distances(found.poses, truth)[[0, -1]].max() < 100


def test_an_endless_stream_has_a_bounded_lag_and_constant_memory():
    def endless():
        for number in count():
            read.append(number)
            person = Person(cloud, keypoints, torch.ones(21), identity=number // 100, time=number / 10)
            yield Moment(number, number / 10, [person])

    def held_after(more):
        assert all(read[-1] - frame.number <= 31 and frame.people for frame in islice(frames, more))
        return sum(type(each) in (Keyframe, Moment, Person) for each in gc.get_objects())

    read = []
    cloud = standing_pose().repeat(2, 1, 1)
    keypoints = with_face(standing_pose())[:, :2]
    frames = stream_motion(endless(), "", MotionOptions(lag=2))
    early = held_after(150)
    assert held_after(400) < early + 30


def sliding(frames, step=1):
    """Pictures in which a person moves before a fixed camera."""
    wide = np.pad(PHOTO, [(0, 0), (0, 32), (0, 0)])
    return [np.roll(wide, step * number, axis=1) for number in range(frames)]


def test_a_video_its_folder_and_its_loop_give_one_motion(home):
    def webcam():
        buffer = np.empty_like(pictures[0])
        for picture in pictures:
            buffer[:] = picture
            yield buffer

    pictures = sliding(6)
    (home / "frames").mkdir()
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(home / f"frames/{number + 7}.png")
    video = film(home / "clip.mkv", pictures, codec="ffv1", pixels="bgr0", rate=50)
    (expected,) = diffpose.track(video, BOX, n=8)
    assert_sound(expected)
    assert len(expected) == 6 and expected.source == video.as_posix()
    assert torch.equal(poses_of(diffpose.predict(video, BOX, n=8)), expected.poses)
    for source in (home / "frames", webcam()):
        assert torch.allclose(diffpose.track(source, BOX, n=8, fps=50)[0].poses, expected.poses, atol=0.1)


def test_uneven_times_and_bursts_are_kept_and_a_cut_starts_new_tracks():
    times = 100 + np.cumsum([0, 0.03, 1e-7, 0.2, 0.06, 0.03, 0.03, 0.03])
    pictures = [PHOTO] * 3 + [data.coffee()[:384:3, :384:3]] * 3 + [PHOTO] * 2
    before, after = diffpose.track(list(zip(times, pictures)), n=8, finder="blazepose")
    assert np.allclose(torch.cat([before.times, after.times]), times[[0, 1, 2, 6, 7]] - 100)
    assert before.identity != after.identity


def test_a_moving_camera_is_noticed(capsys):
    scene = np.hstack([PHOTO, data.coffee()[:384:3, ::3]])
    (found,) = diffpose.track([scene[:, shift : shift + 280] for shift in range(0, 20, 4)], BOX, n=8, fps=4)
    assert found.camera_moved and found.up.isnan().all() and np.isnan(found.floor)
    assert found.positions.isfinite().all() and "the camera moves" in capsys.readouterr().err


def test_a_loop_that_breaks_keeps_its_start_and_one_that_is_closed_leaves_no_thread(capsys):
    threads = set(threading.enumerate())
    assert len(diffpose.track([PHOTO, PHOTO, None], BOX, n=8, fps=30)[0]) == 2
    message = capsys.readouterr().err
    assert "Frame 2" in message and ".." not in message
    frames = diffpose.stream((PHOTO for _ in count()), BOX, n=8, fps=240, lag=0)
    assert np.array_equal(next(frames).image, PHOTO)
    frames.close()
    assert set(threading.enumerate()) <= threads
