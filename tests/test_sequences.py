"""Frames from files, folders and a user's loop, and ranges of time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data
from video_fixtures import blank_packet, film

from diffpose.io.sequences import read_frames
from diffpose.support.errors import InputError

PICTURES = [data.astronaut()[100:164, 4 * step : 4 * step + 96] for step in range(40)]
OPEN_GROUPS = {"x264-params": "keyint=8:min-keyint=8:bframes=3:b-adapt=0:open-gop=1:scenecut=0"}


@pytest.mark.parametrize(
    ("name", "codec", "encoder"),
    [
        ("a.mp4", "libx264", {"g": "8"}),
        ("open.mp4", "libx264", OPEN_GROUPS),
        ("open.mkv", "libx264", OPEN_GROUPS),
        ("open.ts", "libx264", OPEN_GROUPS),
        ("a.avi", "libx264", {"g": "8"}),
        ("a.h264", "libx264", {"g": "8"}),
        ("a.vob", "mpeg2video", {"g": "8", "bf": "2"}),
        ("a.webm", "libvpx", {"g": "8"}),
    ],
)
def test_a_range_holds_the_frames_of_the_whole_file(tmp_path, capsys, name, codec, encoder):
    path = film(tmp_path / name, PICTURES, codec, rate=25, encoder=encoder)
    whole = list(read_frames(path))
    for first in (1, 7, 8, 15, 22, 39):
        part = list(read_frames(path, start=first / 25, end=(first + 3) / 25))
        assert [frame.number for frame in part] == list(range(40))[first : first + 3]
        for frame in part:
            assert frame.time == pytest.approx(whole[frame.number].time)
            assert np.array_equal(frame.image, whole[frame.number].image)
    assert not capsys.readouterr().err


def test_frames_long_before_the_start_are_not_decoded(tmp_path, capsys):
    path = film(tmp_path / "a.mp4", PICTURES, encoder={"g": "8"})
    blank_packet(path, 2)
    assert next(read_frames(path, start=3.9)).number == 39 and list(read_frames(path, start=3))
    assert "damaged" not in capsys.readouterr().err
    assert list(read_frames(path, end=1)) and "damaged" in capsys.readouterr().err


def test_a_rate_replaces_a_files_own_times(tmp_path):
    frames = read_frames(film(tmp_path / "slow.mp4", PICTURES), fps=200, start=0.1, end=0.11)
    assert [(frame.number, frame.time) for frame in frames] == [(20, 0.1), (21, 0.105)]


def test_a_turned_frame_knows_its_size_and_is_scaled_upright(tmp_path):
    frame = next(read_frames(film(tmp_path / "phone.mp4", PICTURES[:2], matrix=[[0, 1], [-1, 0]])))
    expected = Image.fromarray(np.rot90(PICTURES[0], -1)).reduce(2)
    assert frame.size == (64, 96) and frame.image.flags.c_contiguous
    assert abs(frame.resized((32, 48)) - np.asarray(expected, int)).mean() < 5


def test_a_folder_is_read_in_natural_order_and_a_broken_picture_is_a_lost_frame(tmp_path, capsys):
    for number in range(12):
        Image.fromarray(PICTURES[number]).save(tmp_path / f"{number}.png")
    (tmp_path / "9.png").write_bytes(b"")
    frames = list(read_frames(tmp_path, fps=10, start=0.8))
    assert [(frame.number, frame.time) for frame in frames] == [(8, 0.8), (10, 1.0), (11, 1.1)]
    assert np.array_equal(frames[1].image, PICTURES[10]) and "9.png" in capsys.readouterr().err

    with pytest.raises(InputError, match="Give their frame rate"):
        next(read_frames(tmp_path))
    Image.fromarray(PICTURES[0][:50]).save(tmp_path / "12.png")
    with pytest.raises(InputError, match=r"12\.png: it has 96 × 50 pixels"):
        list(read_frames(tmp_path, fps=10))
    film(tmp_path / "clip.mp4", PICTURES[:2])
    with pytest.raises(InputError, match=r"clip\.mp4 is not one"):
        next(read_frames(tmp_path, fps=10))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (PICTURES, {"fps": 0}, "fps must be"),
        (PICTURES, {"fps": float("nan")}, "fps must be"),
        (PICTURES, {"fps": 30, "start": -1}, "start must be"),
        (PICTURES, {"fps": 30, "end": "1:30"}, "end must be"),
        (PICTURES, {"fps": 30, "start": 1, "end": 1}, "end must come after start"),
        ([], {"fps": 30}, "it has no frame"),
        ([PICTURES[0], None], {"fps": 30}, "Frame 1: .* cannot be read as an image"),
        ([(True, PICTURES[0])], {}, "a pair must be"),
        ([(1, PICTURES[0]), (1, PICTURES[1])], {}, "times must rise"),
        ([(1, PICTURES[0])], {"fps": 30}, "leave out fps"),
        (7, {}, "Give a video"),
        ("missing.mp4", {}, "no such file"),
    ],
)
def test_bad_sequences_are_refused(source, options, message):
    with pytest.raises(InputError, match=message):
        list(read_frames(source, **options))


@given(st.integers(1, 39), st.sampled_from([7, 25, 29.97, 240]))
def test_ranges_that_meet_share_no_frame_and_lose_none(split, fps):
    parts = [*read_frames(PICTURES, fps, end=split / fps), *read_frames(PICTURES, fps, start=split / fps)]
    assert [frame.number for frame in parts] == list(range(40))
