import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image

from diffpose.geometry import standing_pose, turn
from diffpose.plots import viewer
from diffpose.prediction.person import Frame, Person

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


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_the_page_draws_offline_and_a_name_stays_text(tmp_path):
    page, shot = tmp_path / "view.html", tmp_path / "shot.png"
    write_page(page, "<b>Tom & Ann</b></script>.mp4", 2)
    assert not re.search(r"<script[^>]*\ssrc=", page.read_text("utf-8"))
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    options = [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={shot}", "--window-size=800,800", "--dump-dom"]
    command = [CHROMIUM, *FLAGS.split(), *as_root, *options, page.as_uri()]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True).stdout

    assert "&lt;b&gt;Tom &amp; Ann&lt;/b&gt;&lt;/script&gt;.mp4</text>" in shown and 'class="slider-group"' in shown
    red, _, blue = np.asarray(Image.open(shot).convert("RGB"), int).transpose(2, 0, 1)
    assert (red - blue > 150).sum() > 200 and (blue - red > 100).sum() > 200  # the orange and the blue limbs
