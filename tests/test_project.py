"""The wheel, the direction of imports, and the shape of notebooks."""

import ast
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import nbformat
from commands import ROOT, TINY, run
from PIL import Image
from skimage.data import camera

LAYERS = [
    "skeleton geometry candidates config errors files devices progress tables notebooks",
    "model data detectors metrics",
    "training evaluation studies preparation prediction checkpoints runs",
    "plots benchmarks experiments cli commands papermill_engine __main__",
]


def test_imports_point_one_way():
    layer = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
    for path in ROOT.glob("diffpose/**/[!_]*.py"):
        parts = path.relative_to(ROOT / "diffpose").with_suffix("").parts
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ImportFrom) and node.level:
                target = (*parts[: -node.level], *(node.module or node.names[0].name).split("."))[0]
                assert layer[target] <= layer[parts[0]], f"{path} imports {target}"
                assert {target, parts[0]} != {"model", "data"}, f"{path} imports {target}"


def test_title_cells_hold_no_prose_for_the_site_to_drop():
    for path in ROOT.glob("nbs/**/[!.]*.ipynb"):
        assert re.fullmatch(r"# .*\n\n> .*", nbformat.read(path, 4).cells[0].source), path


def test_the_wheel_works_outside_the_checkout(home, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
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
