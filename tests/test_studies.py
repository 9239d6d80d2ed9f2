"""What a study's tables may average, and what a job counts as done."""

import json
import os
from functools import partial

import pandas as pd
import pytest
from commands import TINY

from diffpose.config import configure
from diffpose.data.catalogue import Data
from diffpose.evaluation import Scoring, evaluate
from diffpose.evaluation.ablations.clusters import run_locally
from diffpose.evaluation.ablations.results import gather_results, study_tables
from diffpose.evaluation.ablations.rivals import RIVALS, report_rivals, rival_configs
from diffpose.evaluation.ablations.sweeps import Job, plan
from diffpose.evaluation.methods import score_method
from diffpose.geometry import standing_pose
from diffpose.support.errors import InputError
from diffpose.training.runs import finished_runs

BASE = configure("fast", TINY, steps=2)


@pytest.fixture
def jobs():
    jobs = [Job(BASE.change(seed=seed), Data("demo"), (Scoring(frames=3),)) for seed in (1, 2)]
    for job in jobs:
        job()
    return jobs


def test_further_evaluations_of_one_run_leave_the_tables_alone(jobs):
    before = study_tables(gather_results(BASE, "demo", 3), "demo")
    for scoring in (Scoring(n=600, frames=1), Scoring(frames=3, seed=1), Scoring(frames=3, precision="float32")):
        evaluate(scoring=scoring)
    after = study_tables(gather_results(BASE, "demo", 3), "demo")
    assert after["hypotheses"][["seeds", "frames"]].iloc[0].tolist() == ["2", "3"]
    for name, table in before.items():
        pd.testing.assert_frame_equal(table, after[name])


def test_runs_on_different_data_are_not_averaged(jobs):
    run = finished_runs()[0]
    run.record["data"]["fingerprint"] = "other"
    (run.folder / "config.json").write_text(json.dumps(run.record))
    with pytest.raises(InputError, match=f"different data.*{run.folder.name}"):
        gather_results(BASE, "demo", 3)


def test_a_summary_that_lacks_a_protocol_is_scored_again(jobs, home):
    demo = Data("demo").open()
    assert not jobs[0].pending(demo)
    (summary,) = home.glob("outputs/*-seed1-*/metrics/*/summary.csv")
    pd.read_csv(summary)[:1].to_csv(summary)
    assert jobs[0].pending(demo) == [Scoring(frames=3)]


def test_the_rivals_exhibits_have_every_method_and_a_users_own(home, capsys):
    changes = {"steps": 1, "batch_size": 4, "width": 16, "calibrate": False}
    for job in plan("rivals", "study", changes, [Data("demo")], [1], Scoring(frames=2), Scoring(n=20, frames=1)):
        job()

    def standing(frames, n):
        return standing_pose().expand(len(frames.ids), n, 17, 3)

    own = score_method("=mine $1_$", standing, Data("demo"), n=5, frames=2, curve_hypotheses=10, curve_frames=1)
    score_method("on other frames", standing, Data("demo"), frames=3, curve_hypotheses=10, curve_frames=3)
    tables, figures = report_rivals(rival_configs("study", changes), "demo", 2)

    rows = tables["methods"].query("protocol == 'all'").set_index("method")
    assert rows.index.tolist() == [*RIVALS, "=mine $1_$"] and (rows["sampling_ms"][:-1].astype(float) > 0).all()
    assert rows.loc["=mine $1_$", ["hypotheses", "mpjpe"]].tolist() == [5, f"{own.summary['mpjpe'][0]:.1f}"]
    legend = figures["hypothesis-count"].axes[0].get_legend()
    assert [text.get_text() for text in legend.texts] == rows.index.tolist()
    assert {"DiffPose, side", "flow, side"} <= {ax.get_title() for ax in figures["gallery"].axes}
    assert "on other frames lacks a row or a curve" in capsys.readouterr().err
    assert ",'=mine" in next(home.glob("outputs/figures/rivals-*/methods.csv")).read_text()


def test_local_jobs_share_out_the_gpus_that_the_user_chose(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    ended = run_locally([partial(os.getenv, "CUDA_VISIBLE_DEVICES")] * 2, parallel=2)
    assert sorted(job.result() for job in ended) == ["2", "3"]
