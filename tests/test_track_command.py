"""`diffpose predict` on videos and other sequences."""

import json

import numpy as np
import pandas as pd
import pytest
from commands import diffpose_here
from motion_fixtures import walk, write_openpose
from PIL import Image
from skimage import data
from video_fixtures import film

import diffpose
from diffpose.io.videos import read_video
from diffpose.prediction.motion import moments
from diffpose.support.errors import InputError

KEYPOINTS = walk(0.4)[1]
PAIR = np.stack([KEYPOINTS, KEYPOINTS / 2 + (400, 0)], 1)
PHOTO = data.astronaut()[::4, ::4].copy()
BOX = "5,4,91,127"
MOTION_FORMATS = ["bvh", "c3d", "glb", "mot", "trc"]


@pytest.fixture
def out(home):
    return home / "out"


@pytest.fixture
def predict(out):
    """Runs the command, checks its exit status, and returns its output."""

    def run(*arguments, status=0):
        found, output = diffpose_here("predict", "-n", 8, "--out", out, *arguments)
        assert found == status, output
        return output

    return run


def listing(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".diffpose")


def saved(path, array):
    np.save(path, array)
    return path


def test_every_format_of_two_people_holds_what_track_gives(predict, home, out):
    source = saved(home / "=a b#é%d.npy", PAIR)
    formats = ",".join(["json", "csv", "npz", "html", *MOTION_FORMATS])
    assert "2 people" in predict(source, "--fps", 30, "--image-size", "720x1280", "--height", 1.7, "--formats", formats)
    tracks = diffpose.track(source, n=8, fps=30, image_size=(720, 1280), height=1.7)
    expected = ["json", "csv", "npz", "html", *MOTION_FORMATS, *(f"person1.{name}" for name in MOTION_FORMATS)]
    assert listing(out) == sorted(f"{source.name}.{suffix}" for suffix in expected)

    arrays = np.load(out / f"{source.name}.npz")
    table = pd.read_csv(out / f"{source.name}.csv")
    entries = json.loads((out / f"{source.name}.json").read_text())["people"]
    for track, infix in zip(tracks, ["", "person1."], strict=True):
        rows = arrays["identity"] == track.identity
        assert np.array_equal(arrays["hypotheses"][rows], track.hypotheses.transpose(0, 1))
        assert np.allclose(np.array([entry["pose"] for entry in entries])[rows], track.poses, atol=1e-3)
        assert np.allclose(table["left_knee_high_deg"][rows], track.angles["left_knee_high"], atol=1e-3)
        track.save(home / "own.bvh", overwrite=True)
        assert (home / "own.bvh").read_bytes() == (out / f"{source.name}.{infix}bvh").read_bytes()


def test_overwriting_removes_the_files_of_people_who_are_gone(predict, home, out):
    arguments = [saved(home / "pair.npy", PAIR), "--fps", 30, "--formats", "trc"]
    predict(*arguments)
    assert "pair.npy.trc exists" in predict(*arguments, status=1)
    assert listing(out) == ["pair.npy.person1.trc", "pair.npy.trc"]
    predict(*arguments, "--main-only", "--overwrite")
    assert listing(out) == ["pair.npy.trc"]


@pytest.mark.parametrize("frames", [0, 1, 2])
def test_nobody_or_hardly_any_frames(predict, home, out, frames):
    points = KEYPOINTS.copy()
    points[frames:] = np.nan
    formats = ["csv", "npz", "html", *MOTION_FORMATS]
    output = predict(saved(home / "few.npy", points), "--fps", 30, "--formats", ",".join(formats))
    assert len(pd.read_csv(out / "few.npy.csv")) == frames and ("no person found" in output) == (frames == 0)
    assert len(listing(out)) == (len(formats) if frames else 3)


def test_a_glob_of_keypoint_files_gives_what_their_folder_does(predict, home, out):
    folder = write_openpose(home / "walk", [[] if number == 4 else people for number, people in enumerate(PAIR)])
    predict(folder, "--fps", 30, "--formats", "csv")
    expected = (out / "walk.frames.csv").read_text()
    predict(*sorted(folder.iterdir()), "--fps", 30, "--formats", "csv", "--overwrite")
    assert listing(out) == ["walk.frames.csv"] and (out / "walk.frames.csv").read_text() == expected
    assert len(expected.splitlines()) == 1 + 2 * len(PAIR)


def test_several_sequences_in_a_folder_are_tracked_apart(predict, home, out):
    folder = write_openpose(home / "walk", PAIR[:3, :1], name="left")
    write_openpose(folder, PAIR[:4, 1:], name="right")
    saved(folder / "whole.npy", KEYPOINTS[:5])
    predict(folder, "--fps", 30, "--formats", "csv")
    lengths = {name: len(pd.read_csv(out / name)) for name in listing(out)}
    assert lengths == {"walk.frames.csv": 3, "walk.frames-2.csv": 4, "whole.npy.csv": 5}


def test_frames_spare_the_video_that_they_came_from_and_are_not_joined_by_results(predict, home):
    folder = home / "walk"
    folder.mkdir()
    for number in (8, 9, 10):
        Image.fromarray(PHOTO).save(folder / f"{number}.png")
    (folder.parent / "walk.mp4").write_text("the original")
    options = ["--fps", 30, "--box", BOX, "--formats", "csv,overlay", "--overwrite"]
    predict(folder, *options, "--out", home)
    assert (home / "walk.mp4").read_text() == "the original" and len(list(read_video(home / "walk.frames.mp4"))) == 3

    predict(folder, *options, "--out", folder)
    assert "own results" in predict(*sorted(folder.glob("[!.]*")), *options, "--out", folder)
    assert pd.read_csv(folder / "walk.frames.csv")["frame"].tolist() == [0, 1, 2]


def test_a_video_by_default_and_its_results_are_no_inputs(predict, home, out, monkeypatch):
    labels = []
    monkeypatch.setattr(moments, "progress", lambda frames, label, **_: labels.append(label) or frames)
    video = film(home / "walk.mp4", [PHOTO] * 6)
    predict(video, "--box", BOX, "--start", 0.2, "--end", 0.5)
    assert labels == ["walk.mp4"]
    assert listing(out) == ["walk.mp4.csv", "walk.mp4.json", "walk.mp4.mp4", "walk.mp4.png"]
    assert pd.read_csv(out / "walk.mp4.csv")["frame"].tolist() == [2, 3, 4]
    assert "holds no photo" in predict(out, "--fps", 30, status=1)
    for result in out.glob("walk*"):
        with pytest.raises(InputError, match="own results"):
            diffpose.track(result, fps=30)


def test_a_rate_is_that_of_each_video_in_a_folder(predict, home, out):
    folder = home / "slow"
    folder.mkdir()
    for name in "ab":
        film(folder / f"{name}.mp4", [PHOTO] * 2)
    predict(folder, "--fps", 200, "--box", BOX, "--formats", "csv")
    assert [pd.read_csv(out / name)["time_s"].tolist() for name in listing(out)] == [[0, 0.005]] * 2
    people = diffpose.predict(folder, [5, 4, 91, 127], n=8, fps=200)
    assert [(person.source[-5], person.time) for person in people] == [("a", 0), ("a", 0.005), ("b", 0), ("b", 0.005)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--formats", "bvh"], "needs a motion"),
        (["--main-only"], "needs a frame rate"),
        (["--fps", 30, "--formats", "overlay"], "needs pictures"),
        (["--fps", 30, "--start", 9], "nobody in that range"),
        (["--fps", 0], "fps must be"),
        (["--fps", 30, "--start", 2, "--end", 1], "end must come after start"),
    ],
)
def test_a_refusal_writes_nothing(predict, home, out, options, message):
    assert message in predict(saved(home / "walk.npy", KEYPOINTS), *options, status=1)
    assert not list(out.glob("walk*"))


def test_a_video_that_is_cut_short_keeps_its_motion_and_one_of_nobody_its_tables(predict, home, out):
    broken = film(home / "cut.mp4", [np.roll(PHOTO, shift, 1) for shift in range(16)], "mpeg4", movflags="faststart")
    broken.write_bytes(broken.read_bytes()[: broken.stat().st_size * 3 // 4])
    assert "cut short" in predict(broken, "--box", BOX, "--formats", "bvh,html", status=1)
    empty = film(home / "empty.mp4", [0 * PHOTO] * 2)
    assert "no person found" in predict(empty, "--finder", "blazepose", "--formats", "csv,overlay,plot,bvh")
    assert listing(out) == ["cut.mp4.bvh", "cut.mp4.html", "empty.mp4.csv", "empty.mp4.mp4"]
