"""papermill in a terminal, the command line, and `import diffpose`."""

import json
import os
import pty
import shutil
from contextlib import suppress

import nbformat
import pandas as pd
import pytest
from commands import ROOT, TINY, diffpose_here, run, run_diffpose, start

import diffpose

LAUNCHED_AT_WORK = {"train", "evaluate", "prepare", "ablate", "figures", "benchmark"}  # below, or in test_manual.py


def takes_parameters(notebook):
    return any("parameters" in cell.metadata.get("tags", []) for cell in nbformat.read(notebook, 4).cells)


def in_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    process, output = start("papermill", *arguments, stdin=theirs, stdout=theirs, stderr=theirs), b""
    os.close(theirs)
    with suppress(OSError):  # Linux ends a terminal with an error
        while chunk := os.read(ours, 4096):
            output += chunk
    return process.wait(), output.decode()


def test_papermill_trains_and_evaluates_with_no_output_path(home):
    status, output = in_a_terminal("nbs/train.ipynb", "-p", "seed", 3, "-p", "steps", 20, "-p", "changes", TINY)
    assert status == 0 and "Synthetic poses" in output and "data set cmu" in output, output
    assert "WARNING" not in output and "ERROR" not in output, output
    (folder,) = home.glob("outputs/fast-demo-seed3-*")
    assert json.loads((folder / "config.json").read_text())["seed"] == 3
    assert diffpose.load(folder).config.head.width == 32

    status, output = in_a_terminal("nbs/evaluate.ipynb", "-p", "frames", 20)
    assert status == 0 and f"Figures: {folder}" in output, output
    (summary,) = folder.glob("metrics/*/summary.csv")
    assert pd.read_csv(summary)["protocol"].tolist() == ["all", "ambiguous"]
    assert {path.stem for path in folder.glob("figures/*/*.png")} == {"gallery", "hypothesis-count", "reliability"}

    again = run_diffpose("train", "--seed", 3, "--steps", 20, "--changes", TINY)
    assert "already finished" in again and "val_mpjpe" in again


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in ROOT.glob("nbs/*.ipynb") if takes_parameters(path)} - LAUNCHED_AT_WORK)
)
def test_every_other_notebook_runs_under_papermill(home, monkeypatch, name):
    monkeypatch.setenv("IN_TEST", "1")  # at a tiny size
    run("papermill", f"nbs/{name}.ipynb")
    (executed,) = home.glob(f"outputs/notebooks/{name}-*.ipynb")
    assert {cell.metadata.papermill.status for cell in nbformat.read(executed, 4).cells} == {"completed"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "sead", 3], "Did you mean 'seed'?"),
        (["-y", "sead: 3"], "'seed'?"),
        (["-p", "seed", "x"], "seed must be"),
    ],
)
def test_a_bad_parameter_stops_before_any_work(home, arguments, message):
    status, output = in_a_terminal("nbs/train.ipynb", *arguments)
    assert status == 1 and message in output and "Traceback" not in output and not list(home.glob("outputs/fast*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["train", "--steps", 0], "steps must be a whole number"), (["evaluate"], "holds no finished run")],
)
def test_bad_input_gets_one_line(arguments, message):
    status, output = diffpose_here(*arguments)
    assert status == 1 and message in output and len(output.splitlines()) == 1


@pytest.mark.parametrize("arguments", [["-c", "import diffpose"], ["-m", "diffpose", "--help"]])
def test_no_torch_is_imported_until_it_is_needed(arguments):
    imported = run("python", "-X", "importtime", *arguments)
    assert " diffpose\n" in imported and " torch\n" not in imported


def test_the_package_is_what_the_notebooks_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    run("nbdev-export", cwd=tmp_path)
    fresh, committed = (
        {path.relative_to(root): path.read_text() for path in root.glob("diffpose/**/*.py")}
        for root in (tmp_path, ROOT)
    )
    assert fresh == committed, "run `make export`"
