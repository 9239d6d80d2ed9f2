"""papermill in a terminal, the command line, and `import diffpose`."""

import json
import os
import pty
import shutil
from contextlib import suppress

import pandas as pd
import pytest
from commands import ROOT, TINY, finish, run, start

import diffpose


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
    assert diffpose.load(folder).config.network.width == 32

    status, output = in_a_terminal("nbs/evaluate.ipynb", "-p", "frames", 20)
    assert status == 0 and f"Figures: {folder}" in output, output
    (summary,) = folder.glob("metrics/*/summary.csv")
    assert pd.read_csv(summary)["protocol"].tolist() == ["all", "ambiguous"]
    assert {path.stem for path in folder.glob("figures/*/*.png")} == {"gallery", "hypothesis-count", "reliability"}

    again = run("diffpose", "train", "--seed", 3, "--steps", 20, "--changes", TINY)
    assert "already finished" in again and "val_mpjpe" in again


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
    status, output = finish(start("diffpose", *arguments))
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
