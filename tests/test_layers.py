"""Imports point one way, wherever in a module they stand."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
from commands import ROOT

LAYERS = [
    "support",
    "skeleton geometry angles camera candidates observation config metrics results world",
    "model detectors plots",
    "data io",
    "training",
    "prediction",
    "evaluation",
    "speed cli __main__ __init__",
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("diffpose/**/*.py")
    if path.name != "_modidx.py"
}


def imported_names(source, package):
    """The absolute, dotted name of everything that `source` imports."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names if alias.name != "diffpose")  # which loads nothing by itself
            case ast.ImportFrom(module=module, names=names, level=level):
                parent = resolve_name("." * level + (module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in names)
            case ast.Attribute(value=ast.Name(id="diffpose"), attr=name) if not name.startswith("__"):
                yield f"diffpose.{name}"
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith("import_module"):
                    yield resolve_name(name, package)


def imported_modules(source, package):
    """The modules of this package that `source` imports, or imports from."""
    ours = (name for name in imported_names(source, package) if name.startswith("diffpose."))
    return {name if name in FILES else name.rpartition(".")[0] for name in ours}


def part(module):
    """The folder or file directly under diffpose/ that holds `module`."""
    return f"{module}.__init__".split(".")[1]


@pytest.fixture(scope="module")
def imports():
    """What each module imports. The public names in `diffpose/__init__` are loaded on use, and do not count."""
    return {
        module: imported_modules(path.read_text(encoding="utf-8"), ".".join(path.parent.relative_to(ROOT).parts))
        for module, path in FILES.items()
        if module != "diffpose"
    }


def test_imports_point_one_way(imports):
    assert {part(module) for module in imports} <= set(DEPTH), "give the new part a layer"
    wrong = [
        f"{module} imports {target}"
        for module, targets in imports.items()
        for target in targets
        if DEPTH[part(target)] > DEPTH[part(module)] or {part(module), part(target)} == {"model", "data"}
    ]
    assert not wrong, "\n".join(sorted(wrong))


def test_no_modules_import_each_other_in_a_cycle(imports):
    ordered = list(TopologicalSorter(imports).static_order())  # a CycleError lists the modules of a cycle
    assert set(ordered) <= set(FILES)


@pytest.mark.parametrize(
    ("source", "module"),
    [
        ("def draw():\n    from ..prediction.photos import predict", "diffpose.prediction.photos"),
        ("if TYPE_CHECKING:\n    from diffpose.prediction import photos", "diffpose.prediction.photos"),
        ("import diffpose.prediction.photos as photos", "diffpose.prediction.photos"),
        ("importlib.import_module('diffpose.prediction.photos')", "diffpose.prediction.photos"),
        ("from . import poses", "diffpose.plots.poses"),
        ("from ..evaluation import Scoring", "diffpose.evaluation"),
        ("import diffpose\ndiffpose.predict", "diffpose"),
    ],
)
def test_no_kind_of_import_is_missed(source, module):
    assert imported_modules(source, "diffpose.plots") == {module}
