"""The wheel, the manual's commands, and the direction of imports."""

import ast
import re
import shlex
import shutil
import sys
import sysconfig
from itertools import pairwise
from pathlib import Path

import pytest
from commands import ROOT, TINY, run
from papermill.inspection import inspect_notebook
from PIL import Image
from skimage.data import camera

from diffpose.papermill_engine import paths_among

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LAYERS = [
    "skeleton geometry candidates config errors files devices progress tables notebooks",
    "model data detectors metrics",
    "training evaluation studies preparation prediction checkpoints runs",
    "plots benchmarks experiments cli commands papermill_engine __main__",
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), flags=re.S)


def commands(page):
    return [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines() if line]


def test_imports_point_one_way():
    layer = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
    for path in ROOT.glob("diffpose/**/[!_]*.py"):
        parts = path.relative_to(ROOT / "diffpose").with_suffix("").parts
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ImportFrom) and node.level:
                target = (*parts[: -node.level], *(node.module or node.names[0].name).split("."))[0]
                assert layer[target] <= layer[parts[0]], f"{path} imports {target}"
                assert {target, parts[0]} != {"model", "data"}, f"{path} imports {target}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_notebook_parameters_exist(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists(), link
    for program, *arguments in filter(None, commands(page)):
        if program == "papermill":
            (notebook,), names = paths_among(arguments), [name for flag, name in pairwise(arguments) if flag == "-p"]
            assert set(names) <= set(inspect_notebook(str(ROOT / notebook))), arguments


@pytest.mark.parametrize("page", ["README.md", "docs/formats.md", "docs/architecture.md"])
def test_python_examples_run(page, home, monkeypatch):
    monkeypatch.chdir(home)
    Image.fromarray(camera()).save("photo.jpg")
    names = {}
    for block in blocks(ROOT / page, "python"):
        exec(block, names)
    assert len(names) > 1


def test_the_training_page_runs_at_a_small_size(home):
    for program, *arguments in commands(ROOT / "docs/training.md"):
        flag = (lambda name: ["-p", name]) if program == "papermill" else (lambda name: [f"--{name}"])
        small = [*flag("steps"), 10] if "train" in " ".join(arguments) else [*flag("frames"), 10]
        if "train" in " ".join(arguments) and "changes" not in arguments:
            small += [*flag("changes"), TINY]
        arguments = [f"{word}, {TINY}" if "kind=" in word else word for word in arguments]
        if program == "torchrun":
            arguments = ["--local-addr", "127.0.0.1", *arguments, "--device", "cpu"]
        run(program, *arguments, *small)
    assert len(list(home.glob("outputs/fast-*/weights.safetensors"))) == 3  # the first two lines are one run


def test_the_wheel_works_outside_the_checkout(home):
    source = shutil.copytree(ROOT / "diffpose", home / "source/diffpose").parent
    for name in ["README.md", "LICENSE", "MANIFEST.in", "pyproject.toml", "settings.ini", "setup.py"]:
        shutil.copy(ROOT / name, source)
    run("python", "-m", "build", "--outdir", home / "dist", source)  # by way of the source archive

    # A new environment that borrows the libraries, but not the checkout.
    run("python", "-m", "venv", "--without-pip", home / "env")
    python = home / "env/bin/python"
    run("pip", "--python", python, "install", "--no-deps", *home.glob("dist/*.whl"))
    site = home / f"env/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    program = home / "env/bin/diffpose"
    run(program, "train", "--steps", 10, "--changes", TINY, cwd=home)
    assert "mpjpe" in run(program, "evaluate", "--frames", 10, cwd=home)
    Image.fromarray(camera()).save(home / "photo.jpg")
    run(program, "predict", "photo.jpg", cwd=home)
    assert list(home.glob("outputs/predictions/photo*.json"))
    script = "import diffpose, numpy; diffpose.lift(numpy.random.rand(17, 2)).pose; print(diffpose.__file__)"
    assert Path(run(python, "-c", script, cwd=home).strip()).is_relative_to(site)
