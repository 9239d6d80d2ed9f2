"""Kills, full disks, rivals and broken files."""

import os
import random
import resource
import shutil
import signal
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest
import torch
from commands import KILLS, ROOT, TINY, finish, run, start, wait_for
from safetensors.torch import load_file

import diffpose
from diffpose.config import configure
from diffpose.data.catalogue import Data
from diffpose.evaluation import Scoring, evaluate
from diffpose.support.errors import InputError
from diffpose.support.files import claimed
from diffpose.training.loop import train
from diffpose.training.runs import current_names, finished_runs, run_for

STEPS = 300 * KILLS
TRAIN = ["train", "--steps", STEPS, "--changes", TINY]


def same_weights(one, other):
    one = current_names(load_file(one))
    other = current_names(load_file(other))
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.communicate()


def saved_again(home):
    """A condition that holds once a training state has been saved after this call."""

    def stamps():
        return {path.stat().st_mtime_ns for path in home.glob("outputs/*/state.pt")}

    before = stamps()
    return lambda: stamps() - before


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DIFFPOSE_HOME", str(tmp_path_factory.mktemp("uninterrupted")))
        run("diffpose", *TRAIN)
        return finished_runs()[0]


@pytest.mark.slow
def test_training_survives_kills_and_a_full_disk(home, uninterrupted):
    chance = random.Random(0)
    for attempt in range(KILLS):
        saved, process = saved_again(home), start("diffpose", *TRAIN)
        wait_for(saved if attempt == 0 else lambda: "Training" in process.stdout.readline())  # noqa: B023
        time.sleep(chance.uniform(0, 0.25 * KILLS))
        kill(process)

    def small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    status, output = finish(start("diffpose", *TRAIN, preexec_fn=small_disk))
    assert status == 1 and "File too large" in output and "Traceback" not in output, output
    assert "Resuming at step" in run("diffpose", *TRAIN)
    (resumed,) = finished_runs()
    assert same_weights(resumed.weights, uninterrupted.weights) and not list(resumed.folder.glob(".partial*"))
    pd.testing.assert_frame_equal(resumed.log.drop(columns="seconds"), uninterrupted.log.drop(columns="seconds"))


def test_a_second_process_is_kept_out():
    with claimed(run_for(configure("fast", TINY, steps=STEPS), "demo", Data("demo").open().fingerprint).folder):
        status, output = finish(start("diffpose", *TRAIN))
    assert status == 1 and "another process is writing" in output


def test_a_loss_that_is_not_finite_stops_the_run():
    with pytest.raises(InputError, match="the loss is (nan|inf)"):
        train(configure("fast", TINY, steps=500, learning_rate=1e6), Data("demo"))
    assert not finished_runs()


@pytest.mark.parametrize("name", ["weights.safetensors", "config.json"])
def test_a_truncated_run_is_refused_by_name(home, name):
    folder = shutil.copytree(ROOT / "tests/fixtures/run-v1", home / "copy")
    os.truncate(folder / name, 200)
    with pytest.raises(InputError, match=name):
        diffpose.load(folder)


def test_checkpoints_that_are_cut_or_would_run_code_are_refused(home):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(home / "ran"),)

    torch.save({"model": Payload()}, home / "code.pt")
    with pytest.raises(InputError, match="code.pt.*could run code"):
        diffpose.load(home / "code.pt")
    assert not (home / "ran").exists()
    os.truncate(home / "code.pt", 300)
    with pytest.raises(InputError, match="code.pt: cannot be read"):
        diffpose.load(home / "code.pt")


def test_a_run_of_format_1_opens_and_resumes(home):
    stored = ROOT / "tests/fixtures/run-v1"
    model = diffpose.load(stored, device="cpu")
    heatmaps, truth = Data("demo").open().split("val").read(torch.arange(50).numpy())
    assert (model.sample(heatmaps).mean(1) - truth).norm(dim=-1).mean() == pytest.approx(135.3, rel=0.02)

    folder = run_for(model.config, "demo", Data("demo").open().fingerprint).folder
    assert folder.name == "fast-demo-seed42-a28c2867"
    shutil.copytree(stored, folder, ignore=shutil.ignore_patterns("weights.*"))
    assert same_weights(train(model.config, Data("demo"), "cpu").weights, stored / "weights.safetensors")


def two_processes(*arguments):
    return start(
        "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "-m", "diffpose", *arguments
    )


@pytest.mark.slow
def test_two_processes_resume_after_one_is_killed(home):
    arguments = ["train", "--steps", 400, "--changes", TINY, "--device", "cpu"]
    assert finish(two_processes(*arguments))[0] == 0
    whole = shutil.move(finished_runs()[0].folder, home / "whole")

    saved, launcher = saved_again(home), two_processes(*arguments)
    wait_for(saved)
    psutil.Process(launcher.pid).children()[-1].kill()
    assert finish(launcher)[0] != 0 and not finished_runs()
    status, output = finish(two_processes(*arguments))
    assert (
        status == 0 and "Resuming" in output and same_weights(finished_runs()[0].weights, whole / "weights.safetensors")
    )


@pytest.mark.slow
def test_two_processes_give_the_table_of_one(home, uninterrupted):
    folder = shutil.copytree(uninterrupted.folder, home / "copy")
    status, output = finish(two_processes("evaluate", folder, "--split", "val", "--frames", 150, "--device", "cpu"))
    assert status == 0, output
    sharded = {path: pd.read_csv(path) for path in folder.glob("metrics/*/*.csv")}
    evaluate(folder, scoring=Scoring("val", frames=150), device="cpu")
    assert len(sharded) == 4
    for path, table in sharded.items():
        pd.testing.assert_frame_equal(table, pd.read_csv(path), rtol=1e-4)


@pytest.mark.slow
def test_a_killed_job_costs_a_study_only_its_own_work(home, uninterrupted):
    settings = {"study": "main", "preset": "fast", "dataset": "demo", "seeds": "42, 1", "steps": STEPS, "changes": TINY}
    settings |= {"frames": 5, "curve_hypotheses": 10, "curve_frames": 2}
    command = ["nbs/ablate.ipynb", *(word for name, value in settings.items() for word in ("-p", name, value))]

    saved, study = saved_again(home), start("papermill", *command)
    wait_for(saved)
    jobs = [child for child in psutil.Process(study.pid).children(True) if "submitit.core._submit" in child.cmdline()]
    jobs[-1].kill()
    status, output = finish(study)
    assert status == 1 and "1 of 2 jobs failed" in output, output
    (survivor,) = finished_runs()
    written = survivor.weights.stat().st_mtime_ns

    chance = random.Random(0)
    for _ in range(KILLS - 1):
        study = start("papermill", *command)
        time.sleep(chance.uniform(5, 14))
        kill(study)
    assert "jobs are already finished" in run("papermill", *command)
    assert (
        survivor.weights.stat().st_mtime_ns == written and len(list(home.glob("outputs/*/metrics/*/summary.csv"))) == 4
    )
    assert same_weights(finished_runs()[-1].weights, uninterrupted.weights)
