import os
import random
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import licensed_fixtures as fixtures
import numpy as np
import pytest
import torch
from commands import KILLS
from hypothesis import given
from hypothesis import strategies as st
from licensed_fixtures import StandIn, grey, write_3dhp, write_h36m

from diffpose.data.licensed import h36m, open_licensed
from diffpose.data.licensed.preparation import prepare
from diffpose.support.errors import InputError

ROOT = Path(__file__).parents[1]
CAMERA = "54138969"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_h36m(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def small(tmp_path):
    return write_h36m(tmp_path / "small", ["S1", "S9"], ["Eating", "Photo"], [CAMERA], frames=32)


def contents(store):
    return {file.name: file.read_bytes() for file in store.iterdir() if file.name != ".lock"}


def finished(store):
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in store.glob("S*.npy")}


def test_the_whole_benchmark_has_its_838_recordings_in_the_authors_order(whole):
    survey = h36m.survey_h36m(whole)
    names = [recording.name for recording in survey.recordings]
    assert survey.missing == {"train": [], "test": []} and len(set(names)) == len(names) == 838
    assert not {f"S11-Directions-0-{CAMERA}", "S5-Waiting-1-55011271"} & set(names)
    first_camera = [name.removesuffix(f"-{CAMERA}") for name in names if name.endswith(CAMERA)]
    assert first_camera[:2] == ["S1-Directions-1", "S1-Directions-0"]  # a space sorts before a dot
    assert first_camera.index("S1-Photo-1") == first_camera.index("S1-Smoking-0") + 1  # it is named TakingPhoto
    assert first_camera.index("S11-Directions-1") == first_camera.index("S9-Walking-0") + 1


def test_the_test_subjects_give_the_published_protocols(whole, tmp_path):
    for subject in ("S9", "S11"):
        (tmp_path / subject).symlink_to(whole / subject)
    (tmp_path / "list.txt").write_bytes(f"\ufeff/S11/Phoning.{CAMERA}/8.jpg\r\n/S9/Eating 1.{CAMERA}/4.jpg".encode())
    store = prepare("h36m", tmp_path, StandIn(), allow_missing=True, frame_list=tmp_path / "list.txt")
    data = open_licensed("h36m")
    assert store == tmp_path / "data/h36m" and "its train data are INCOMPLETE" in data.note and not data.split("val")

    split = data.split("test")
    main, ambiguous = split.protocols()
    assert (main.name, main.group_by, main.rows.tolist()) == ("h36m", "action", list(range(0, 2 * 239, 16)))
    assert (ambiguous.name, ambiguous.group_by) == ("h36ma", None) and split.table.id.is_unique
    assert split.table.id[ambiguous.rows].tolist() == [f"S9/Eating/1/{CAMERA}/3", f"S11/Phoning/0/{CAMERA}/7"]

    heatmaps, poses = split.read(ambiguous.rows)
    joints = [0, 1, 2, 3, 6, 7, 8, 12, 13, 14, 15, 17, 18, 19, 25, 26, 27]
    truth = fixtures.poses(f"S11/Phoning 3.{CAMERA}", 8, 32)[7, joints]
    np.testing.assert_array_equal(poses[1], truth - truth[0])
    np.testing.assert_allclose(heatmaps.mean((1, 2, 3)) * 255, [grey(3), grey(7)], atol=2)


def test_every_frame_of_the_published_list_names_a_recording(whole, shared, tmp_path):
    for subject in ("S9", "S11"):
        (tmp_path / subject).symlink_to(whole / subject)
    listed = h36m.read_frame_list(shared / "h36m/ambiguous_frames.txt")
    names = {recording.name for recording in h36m.survey_h36m(tmp_path).recordings}
    assert len(listed) == h36m.H36MA_FRAMES and {frame[4] % 4 for frame in listed} == {3}
    assert {"-".join(map(str, frame[:4])) for frame in listed} <= names


@given(st.sampled_from(h36m.ACTIONS), st.integers(0, 9), st.sampled_from(h36m.CAMERAS), st.text(min_size=1))
def test_names_parse_back_and_nothing_else_does(action, number, camera, extra):
    name = f"{action}{f' {number}' if number else ''}.{camera}"
    assert h36m.parse_name(name) == (action, number, camera) and h36m.parse_name(name + extra) is None


def test_both_folder_layouts_give_the_same_rows(tmp_path):
    sources = [write_h36m(tmp_path / name, ["S1"], ["Photo"], layout=name) for name in fixtures.LAYOUTS]
    first, second = (prepare("h36m", source, StandIn(), source / "store", allow_missing=True) for source in sources)
    assert contents(first) == contents(second) and len(finished(first)) == 8


def test_one_message_lists_all_that_is_missing_or_damaged(whole, tmp_path):
    subject = shutil.copytree(whole / "S9", tmp_path / "S9")
    for file in subject.glob("*/Posing 1.*"):
        file.unlink()
    (subject / "Videos/Eating.55011271.mp4").unlink()
    (subject / f"Videos/Photo.{CAMERA}.mp4").write_bytes(fixtures.video(8)[:500])
    (subject / f"Videos/Sitting.{CAMERA}.mp4").write_bytes(fixtures.video(5))
    os.truncate(cut := subject / f"Poses_D3_Positions_mono/Smoking.{CAMERA}.cdf", cut.stat().st_size - 1000)
    fixtures.write_cdf(subject / f"Poses_D2_Positions/Walking.{CAMERA}.cdf", np.full((8, 32, 2), np.nan))
    with pytest.raises(InputError) as refusal:
        prepare("h36m", tmp_path, StandIn())
    lines = str(refusal.value).splitlines()[6:-1]
    causes = ["Eating.55011271: video", "a video", "Posing: take 1", "5 frames for 8", "Smoking", "not finite", "S11"]
    assert len(lines) == len(causes) and all(cause in line for cause, line in zip(causes, lines))
    assert not (tmp_path / "data").exists()


def test_a_video_that_breaks_off_stops_the_run_and_keeps_the_rest(small, tmp_path):
    good, path = fixtures.video(32), small / f"S9/Videos/Photo.{CAMERA}.mp4"
    start, end = good.index(b"mdat"), good.index(b"moov") - 4
    path.write_bytes(good[: (start + end) // 2].ljust(end, b"\0") + good[end:])
    with pytest.raises(InputError, match=f"Photo.{CAMERA}.mp4: cannot be read as a video"):
        prepare("h36m", small, StandIn(), allow_missing=True)
    path.write_bytes(good)
    prepare("h36m", small, detector := StandIn(), allow_missing=True)
    assert detector.crops_seen == 8


def test_only_new_corrected_or_damaged_recordings_are_redone(small):
    store = prepare("h36m", small, StandIn(), allow_missing=True)
    before = open_licensed("h36m").fingerprint
    write_h36m(small, ["S11"], ["Eating"], [CAMERA], frames=32)
    fixtures.write_cdf(small / f"S9/Poses_D3_Positions_mono/Photo.{CAMERA}.cdf", np.ones((32, 32, 3)))
    os.truncate(next(store.glob("S1-*.npy")), 1000)
    prepare("h36m", small, detector := StandIn(), allow_missing=True)
    assert detector.crops_seen == 4 * 8 and open_licensed("h36m").fingerprint != before

    before = contents(store)
    with pytest.raises(InputError, match="has the detector hrnet-finetuned, not hrnet-original"):
        prepare("h36m", small, StandIn("hrnet-original"), allow_missing=True)
    assert contents(store) == before


@pytest.mark.slow
def test_killed_runs_resume_to_the_same_store_and_a_second_process_is_kept_out(tmp_path):
    small = write_h36m(tmp_path / "source", ["S9"], h36m.ACTIONS[: 2 * KILLS], h36m.CAMERAS[: 1 + KILLS // 7])
    store, chance = tmp_path / "store", random.Random(0)
    for _ in range(KILLS):
        before = finished(store)
        command = [sys.executable, fixtures.__file__, small, store, "0.2"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while finished(store).keys() == before.keys():
                assert process.poll() is None
                time.sleep(0.01)
            with pytest.raises(InputError, match="another process is writing"):
                prepare("h36m", small, StandIn(), store, allow_missing=True)
            time.sleep(chance.uniform(0, 0.3))
            process.kill()
        assert before.items() <= finished(store).items()
        with pytest.raises(InputError, match="unfinished"):
            open_licensed("h36m", store)
    prepare("h36m", small, StandIn(), store, allow_missing=True)
    assert contents(store) == contents(prepare("h36m", small, StandIn(), allow_missing=True))


def test_a_write_that_fails_is_explained_and_resumes(small, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(InputError, match="Cannot write to .*File too large.*same command resumes"):
            prepare("h36m", small, StandIn(), tmp_path / "store", allow_missing=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(contents(tmp_path / "store")) == ["store.json"]
    store = prepare("h36m", small, StandIn(), tmp_path / "store", allow_missing=True)
    assert contents(store) == contents(prepare("h36m", small, StandIn(), allow_missing=True))


def test_3dhp_keeps_valid_frames_with_universal_poses(tmp_path):
    source = write_3dhp(tmp_path / "source")
    prepare("3dhp", source, StandIn("hrnet-original"))
    data = open_licensed("3dhp")
    split = data.split("test")
    assert data.detector == "hrnet-original" and "INCOMPLETE" not in data.note
    assert [(protocol.name, len(protocol.rows), protocol.group_by) for protocol in split.protocols()] == [
        ("3dhp", 21, None),
        ("3dhp by sequence", 21, "subject"),
        ("studio gs", 11, None),
        ("studio no gs", 7, None),
        ("outdoor", 3, None),
    ]
    heatmaps, poses = split.read(np.array([20]))
    truth = fixtures.poses("TS6", 6, 17)[5, [14, 8, 9, 10, 11, 12, 13, 15, 1, 16, 0, 5, 6, 7, 2, 3, 4]]
    np.testing.assert_array_equal(poses[0], truth - truth[0])
    assert abs(heatmaps.mean() * 255 - grey(5)) < 2

    (source / "TS2/imageSequence/img_000004.jpg").unlink()
    os.truncate(source / "TS3/annot_data.mat", 2000)
    with pytest.raises(InputError, match="TS2: 1 of 5 images.*img_000004.jpg\n.*TS3/annot_data.mat.*truncated"):
        prepare("3dhp", source, StandIn("hrnet-original"))


def test_heatmaps_that_are_no_confidences_are_refused_at_once(small):
    detector = StandIn()
    detector.heatmaps = lambda crops: torch.full((len(crops), 16, 64, 64), 50.0)
    with pytest.raises(InputError, match="Stopped at .*values over 4"):
        prepare("h36m", small, detector, allow_missing=True)
