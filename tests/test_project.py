"""The wheel, the shape of notebooks, and the links in them and in the manual."""

import re
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path

import nbformat
from commands import ROOT, TINY, run
from PIL import Image
from skimage.data import camera

NOTEBOOKS = sorted(path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
API = ROOT / "nbs/api"
USE_THE_INSTALLED_PACKAGE = """
import diffpose
from diffpose.cli.app import app
from diffpose.geometry import standing_pose

app(["evaluate", "--frames", "10"], standalone_mode=False)
app(["predict", "photo.jpg"], standalone_mode=False)
diffpose.lift(standing_pose()[:, :2] + 1000, layout="h36m17").pose
print(diffpose.__file__)
"""


@cache
def cells(notebook):
    return nbformat.read(notebook, 4).cells


def markdown(path):
    """The prose of a page or a notebook, without its code blocks."""
    if path.suffix == ".ipynb":
        text = "\n".join(cell.source for cell in cells(path) if cell.cell_type == "markdown")
    else:
        text = path.read_text(encoding="utf-8")
    return re.sub(r"```.*?```", "", text, flags=re.S)


def anchors(path):
    """The fragments that GitHub makes of a file's headings."""
    headings = re.findall(r"^#+ (.*)", markdown(path), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(path):
    prose = re.sub(r"`[^`]*`|\$\$.*?\$\$", "", markdown(path), flags=re.S)
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        file, _, fragment = link.partition("#")
        target = path.parent / file if file else path
        if not target.exists() or (fragment and fragment.lower() not in anchors(target)):
            yield link


def test_every_link_resolves():
    broken = [f"{path.relative_to(ROOT)}: {link}" for path in PAGES + NOTEBOOKS for link in broken_links(path)]
    assert not broken, "\n".join(broken)


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`\n[1](#a-title) [2](page.md#other) ![3](gone.png) [4](https://example.org) `f[0](x)`")
    assert list(broken_links(page)) == ["page.md#other", "gone.png"]


def test_title_cells_hold_no_prose_for_the_site_to_drop():
    for path in NOTEBOOKS:
        assert re.fullmatch(r"# .*\n\n> .*", cells(path)[0].source), path


def test_each_chapter_exports_the_module_that_its_path_names():
    exported = {}
    for path in (path for path in NOTEBOOKS if path.is_relative_to(API)):
        code = "\n".join(cell.source for cell in cells(path) if cell.cell_type == "code")
        (module,) = re.findall(r"^#\| default_exp (\S+)", code, flags=re.M)
        *package, name = path.relative_to(API).with_suffix("").parts
        allowed = {".".join([*package, ending]) for ending in (name, "__init__", f"{name}.__init__")}
        assert module in allowed or (name, module) == ("main", "__main__"), path
        assert exported.setdefault(module, path) == path, f"{exported[module]} exports {module} too"


def test_the_wheel_works_outside_the_checkout(home, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source = shutil.copytree(ROOT / "diffpose", home / "source/diffpose").parent
    for name in ["README.md", "LICENSE", "MANIFEST.in", "pyproject.toml", "settings.ini", "setup.py"]:
        shutil.copy(ROOT / name, source)
    run("python", "-m", "build", "--no-isolation", "--outdir", home / "dist", source)  # by way of the source archive

    # A new environment that borrows the libraries, but not the checkout.
    run("python", "-m", "venv", "--without-pip", home / "env")
    python = home / "env/bin/python"
    run("pip", "--python", python, "install", "--no-deps", "--no-compile", *home.glob("dist/*.whl"))
    site = home / f"env/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    run(home / "env/bin/diffpose", "train", "--steps", 2, "--changes", TINY, cwd=home)
    Image.fromarray(camera()).save(home / "photo.jpg")
    output = run(python, "-c", USE_THE_INSTALLED_PACKAGE, cwd=home)
    assert "mpjpe" in output and list(home.glob("outputs/predictions/photo*.json"))
    assert Path(output.splitlines()[-1]).is_relative_to(site)
