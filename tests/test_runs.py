"""Loading and scoring runs: stored formats, other files of weights, sources, and the caller's torch settings."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from commands import ROOT, TINY, run
from safetensors.torch import load_file, save_file
from skimage.data import camera

import diffpose
from diffpose.config import configure
from diffpose.data.catalogue import DATASETS, Data
from diffpose.data.dataset import Batch, Split
from diffpose.evaluation import Scoring, evaluate, score_model
from diffpose.model.model import DiffPose
from diffpose.support.errors import InputError
from diffpose.training import calibration
from diffpose.training.loop import train

MAPS = torch.rand(2, 16, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def old_run(home):
    return shutil.copytree(ROOT / "tests/fixtures/run-v1", home / "run")


def test_the_file_that_is_named_is_the_one_that_is_loaded_and_scored(old_run, home):
    best = old_run / "best.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(old_run / "weights.safetensors").items()}, best)
    usual, named = diffpose.load(old_run).state_dict(), diffpose.load(best).state_dict()
    assert all(torch.equal(named[name], 2 * tensor) for name, tensor in usual.items())

    evaluate(best, scoring=Scoring(n=2, frames=1))
    assert not (old_run / "metrics").exists() and list(home.glob("outputs/weights-best-*/metrics/*/summary.csv"))


def test_an_old_run_opens_with_the_settings_that_were_really_read(old_run):
    expected = diffpose.load(old_run).sample(MAPS)
    record = json.loads((old_run / "config.json").read_text())
    record["network"]["likelihood"] = False
    record["process"]["sampling_steps"] = 25
    (old_run / "config.json").write_text(json.dumps(record))
    assert torch.equal(diffpose.load(old_run).sample(MAPS), expected)


@pytest.mark.parametrize("preset", ["fast", "paper", "mdn", "cvae", "normalizing-flow"])
def test_a_model_made_under_inference_mode_or_float64_samples_and_follows_its_weights(preset):
    config = configure(preset, "width=16")
    torch.manual_seed(0)
    model = DiffPose(config)
    expected = model.sample(MAPS, 3)
    with torch.inference_mode():
        other = DiffPose(config)
        other.sample(MAPS, 3)
        other.load_state_dict(model.state_dict())
        assert torch.equal(other.sample(MAPS, 3), expected)
    with default_float64():
        other = DiffPose(config)
        other.load_state_dict(model.state_dict())
        torch.testing.assert_close(other.sample(MAPS, 3), expected)


@contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("setting", ["torch.set_default_dtype(torch.float64)", "torch.inference_mode().__enter__()"])
def test_every_public_call_works_in_a_program_with_other_torch_settings(setting, home):
    script = f"""
import numpy, skimage.data, torch
{setting}
import diffpose
from diffpose.metrics import score
lifted = diffpose.lift(numpy.arange(34).reshape(17, 2) % 7 + 1, intrinsics=(9, 9, 0, 0))
seen = diffpose.predict(skimage.data.camera())[0]
drawn = diffpose.load().sample(numpy.eye(48, 64)[None, None].repeat(17, 1), layout="coco17")
score(drawn, drawn[:, 0]), seen.angles, seen.modes(2), seen.position, seen.projected, seen.plot()
numpy.save({str(home / "poses.npy")!r}, torch.stack([lifted.pose, seen.pose, drawn[0, 0]]))"""
    run("python", "-c", script)
    lifted = diffpose.lift(np.arange(34).reshape(17, 2) % 7 + 1, intrinsics=(9, 9, 0, 0))
    drawn = diffpose.load().sample(np.eye(48, 64)[None, None].repeat(17, 1), layout="coco17")
    expected = torch.stack([lifted.pose, diffpose.predict(camera())[0].pose, drawn[0, 0]])
    torch.testing.assert_close(torch.from_numpy(np.load(home / "poses.npy")), expected, atol=1, rtol=0)


class WithTrueGuess(Split):
    def __init__(self, split):
        self.table, self.split = split.table, split

    def read(self, rows):
        return self.split.read(rows)

    def observe(self, rows):
        observation, pose = super().observe(rows)
        return Batch(replace(observation, guess=pose), pose)


def test_scoring_tells_the_model_the_source_and_the_guess(monkeypatch):
    model, demo, scoring = diffpose.load(), Data("demo").open(), Scoring("val", n=20, frames=30)

    def error():
        return score_model(model, demo, scoring).summary["median_mpjpe"][0]

    as_simulated = error()
    demo.detector = "blazepose"
    as_blazepose = error()
    split = WithTrueGuess(demo.split("val"))
    monkeypatch.setattr(demo, "split", lambda name: split)
    assert abs(as_blazepose - as_simulated) > 2 and abs(error() - as_blazepose) > 2  # scoring is seeded


def test_a_run_that_cannot_be_calibrated_says_so_in_training_and_in_its_tables(monkeypatch, capsys):
    demo = Data("demo").open()
    test = demo.split("test")
    monkeypatch.setattr(demo, "split", {"test": test}.get)
    monkeypatch.setitem(DATASETS, "no-val", lambda data, config: demo)
    run = train(configure("fast", TINY, steps=1).change(calibrate=True), Data("no-val"))
    assert "NOT CALIBRATED" in capsys.readouterr().err
    assert "NOT CALIBRATED" in evaluate(run.folder, scoring=Scoring(n=2, frames=1)).scores.summary["note"][0]


def test_calibrating_the_papers_network_shows_bounded_progress(monkeypatch):
    bars = []
    monkeypatch.setattr(
        calibration, "progress", lambda *_, total, **__: bars.append(bar := MagicMock(total=total)) or bar
    )
    model = DiffPose(configure("paper"))
    monkeypatch.setattr(model, "sample", lambda seen, **_: model.temperature * torch.randn(len(seen), 9, 17, 3))
    calibration.calibrate(model, "simulated", Data("demo").open().calibration_sets()["simulated"])
    updates = [call.args[0] for call in bars[0].__enter__().update.call_args_list]
    assert max(updates) == 20 and 300 <= sum(updates) <= bars[0].total == 1000


def test_a_setting_that_the_data_set_ignores_is_refused_before_any_work(home):
    with pytest.raises(InputError, match="rendered_share would change nothing"):
        train(configure(rendered_share=0.5), Data("demo"))
    assert not (home / "outputs").exists()
