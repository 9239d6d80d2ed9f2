import base64
import io
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from diffpose.geometry import standing_pose, turn
from diffpose.plots import motion_view, viewer
from diffpose.prediction.person import Frame, Person
from diffpose.prediction.track import track_from
from diffpose.prediction.track_files import write_view
from diffpose.prediction.videos import video_writer

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = "--headless --disable-quic --no-first-run --disable-background-networking --disable-component-update"
FLAGS += " --disable-sync --use-angle=swiftshader --enable-unsafe-swiftshader --virtual-time-budget=3000"


def write_page(path, title, frames):
    with viewer.page_writer(path, title) as add:
        for number in range(frames):
            cloud = turn(standing_pose(), "x", torch.linspace(-0.2, 0.2, 10))
            add(Frame([Person(cloud, torch.zeros(21, 2), torch.ones(21))], title, number=number).labelled())


def test_a_long_video_is_thinned_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr(viewer, "MOST_PICTURES", 4)
    write_page(tmp_path / "view.html", "long.mp4", 14)
    assert re.findall(r'"label":"(\d+)"', (tmp_path / "view.html").read_text("utf-8")) == ["0", "4", "8", "12"]


def browse(page):
    """The document once its scripts have run, and the red, green and blue of a screenshot."""
    shot = page.with_suffix(".png")
    assert not re.search(r"<script[^>]*\ssrc=", page.read_text("utf-8"))
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    options = [
        f"--user-data-dir={page.parent / 'profile'}",
        f"--screenshot={shot}",
        "--window-size=800,800",
        "--dump-dom",
    ]
    command = [CHROMIUM, *FLAGS.split(), *as_root, *options, page.as_uri()]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True).stdout
    return shown, np.asarray(Image.open(shot).convert("RGB"), int).transpose(2, 0, 1)


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_the_page_draws_offline_and_a_name_stays_text(tmp_path):
    write_page(tmp_path / "view.html", "<b>Tom & Ann</b></script>.mp4", 2)
    shown, (red, _, blue) = browse(tmp_path / "view.html")
    assert "&lt;b&gt;Tom &amp; Ann&lt;/b&gt;&lt;/script&gt;.mp4</text>" in shown and 'class="slider-group"' in shown
    assert (red - blue > 150).sum() > 200 and (blue - red > 100).sum() > 200  # the orange and the blue limbs


def walker(count, **changes):
    poses = standing_pose().repeat(count, 1, 1)
    track = track_from(poses, turn(poses, "x", torch.tensor([[-0.1], [0.1]])))
    positions = torch.tensor([0, 0, 4000]) + track.times.float()[:, None] * torch.tensor([500, 0, 0])
    return replace(track, positions=positions, up=torch.tensor([0.0, -1, 0]), floor=-970.0, **changes)


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.html)[1])


def test_a_long_motion_is_thinned_and_cut_at_its_gaps(monkeypatch):
    monkeypatch.setattr(motion_view, "MOST_POSES", 20)
    monkeypatch.setattr(motion_view, "MOST_PICTURES", 5)
    frames = torch.cat([torch.arange(100), torch.arange(201, 301)])
    images = ((number / 30, np.zeros((9, 16, 3), np.uint8)) for number in range(400))
    data = data_of(walker(200, frames=frames, times=frames.double() / 30).view(images))
    assert [(each["times"][0], each["times"][-1]) for each in data["stretches"]] == [(0, 3.3), (6.7, 10)]
    assert sum(len(each["poses"]) for each in data["stretches"]) <= 20
    assert np.allclose([each["time"] for each in data["pictures"]], [0, 2.5, 5, 7.5, 10], atol=0.7)


def test_a_view_finds_its_frames_by_number_or_does_without(tmp_path):
    with video_writer(tmp_path / "greys.mp4") as add:
        for number in range(6):
            add(number / 30, np.full((32, 32, 3), 40 * number, np.uint8))
    frames = torch.arange(2, 5)
    slowed = walker(3, frames=frames, times=frames.double(), source=str(tmp_path / "greys.mp4"))
    pictures = data_of(slowed.view())["pictures"]
    greys = [np.mean(Image.open(io.BytesIO(base64.b64decode(each["jpeg"])))) for each in pictures]
    assert [each["time"] for each in pictures] == [2, 3, 4] and np.allclose(greys, [80, 120, 160], atol=4)
    (tmp_path / "greys.mp4").unlink()
    assert data_of(slowed.view())["pictures"] == []


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_a_motion_plays_offline_beside_its_frames(tmp_path):
    magenta = np.full((90, 160, 3), (255, 0, 255), np.uint8)
    write_view([walker(300, source="<b>Tom & Ann.mp4")], tmp_path / "view.html", images=[(0.0, magenta)])
    shown, (red, green, blue) = browse(tmp_path / "view.html")
    assert "<h1>&lt;b&gt;Tom &amp; Ann.mp4</h1>" in shown and re.search(r'id="clock">\d\.\d\d s<', shown)
    assert (red - blue > 150).sum() > 200 and (blue - red > 100).sum() > 200  # the limbs
    assert (green - np.maximum(red, blue) > 50).sum() > 50  # the path
    assert (np.minimum(red, blue) - green > 200).sum() > 10_000  # the frame
