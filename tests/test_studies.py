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
from diffpose.evaluation.ablations.sweeps import Job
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


def test_local_jobs_share_out_the_gpus_that_the_user_chose(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    ended = run_locally([partial(os.getenv, "CUDA_VISIBLE_DEVICES")] * 2, parallel=2)
    assert sorted(job.result() for job in ended) == ["2", "3"]
