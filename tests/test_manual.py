"""The manual's commands and examples, as they are written, on tiny stand-ins for the files that they name."""

import json
import re
import shlex
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from commands import ROOT, TINY, diffpose_here, run, run_diffpose, run_papermill
from licensed_fixtures import write_3dhp, write_authors_file, write_h36m
from papermill.inspection import inspect_notebook
from PIL import Image
from skimage.data import astronaut

from diffpose.config import NETWORKS, Network, configure
from diffpose.data.catalogue import DATASETS, Data
from diffpose.data.licensed.h36m import CAMERAS
from diffpose.detectors.hrnet import build_network
from diffpose.evaluation import evaluate, methods
from diffpose.evaluation.ablations import sweeps
from diffpose.evaluation.methods import score_method
from diffpose.geometry import standing_pose, with_face
from diffpose.model.model import EMBEDDINGS, DiffPose
from diffpose.prediction.videos import video_writer
from diffpose.skeleton import LAYOUTS, UNION, indices
from diffpose.speed.straightforward import Straightforward
from diffpose.training.loop import train

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_THEIR_OWN_TEST = {"README", "architecture", "formats", "licensed-data", "model-card", "photos", "reproducing"}
WITH_THEIR_OWN_TEST |= {"results", "rivals", "speed", "training", "video"}
NARROW = "width=32, batch_size=2, draws=2, calibrate=false"
SMALL = {  # what makes each notebook quick
    "train": {"steps": 1, "changes": NARROW},
    "evaluate": {"frames": 2},
    "ablate": {"steps": 1, "changes": NARROW, "seeds": "42", "frames": 2, "curve_hypotheses": 2, "curve_frames": 1},
    "figures": {"steps": 1, "changes": NARROW, "frames": 2},
    "prepare": {"allow_missing": True, "frame_list": "h36ma.txt"},
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), flags=re.S)


def commands(page, program):
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [line[1:] for line in lines if line[:1] == [program]]


def run_notebook(arguments, launch=False, **settings):
    """A papermill command of the manual, made small. Later settings replace earlier ones, but changes add up."""
    given = dict(zip(arguments[2::3], arguments[3::3]))
    settings = SMALL.get(arguments[0][4:-6], {}) | settings
    if "changes" in given:
        settings["changes"] = f"{given['changes']}, {settings['changes']}"
    if given.get("dataset", "cmu" if "ablate" in arguments[0] or "figures" in arguments[0] else "") == "cmu":
        settings["dataset"] = "demo"  # which needs no download
    line = [*arguments, *(word for setting in settings.items() for word in ("-p", *setting))]
    if launch:
        run("papermill", *line)
    else:
        run_papermill(*line)


def small_command(arguments):
    """A `diffpose` command of the manual, made small."""
    if "train" in arguments:
        return [*arguments, "--steps", 2, "--changes", TINY, "--device", "cpu"]
    if "evaluate" in arguments:
        return [*arguments, "--frames", 10, "--device", "cpu"]
    return arguments


def run_examples(page, **names):
    for block in blocks(page, "python"):
        exec(block, names)
    return names


@pytest.fixture(autouse=True)
def in_a_scratch_folder_with_short_logs(home, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setattr("diffpose.training.loop._LOG_FRAMES", 4)  # or validation outweighs these runs of one step


def standing_keypoints(layout):
    return (with_face(standing_pose())[indices(LAYOUTS[layout], UNION), :2] / 2 + 500).numpy()


def write_openpose_frame(home, number):
    table = np.c_[standing_keypoints("body25") / (1920, 1080), np.ones(25)]
    people = [{"pose_keypoints_2d": table.ravel().tolist()}]
    (home / f"openpose_output/walk_{number:012}_keypoints.json").write_text(json.dumps({"people": people}))


@pytest.fixture
def pictures(home):
    (home / "holiday").mkdir()
    for path in ("photo.jpg", "holiday/beach.jpg"):
        Image.fromarray(astronaut()).save(path)
    with video_writer(home / "walk.mp4") as add:
        for frame in range(3):
            add(frame / 10, astronaut())
    (home / "openpose_output").mkdir()
    write_openpose_frame(home, 7)


@pytest.fixture
def sequences(home, pictures):
    """Two frames, as pictures and as keypoints."""
    (home / "frames").mkdir()
    for number in range(2):
        shutil.copy("photo.jpg", f"frames/{number}.jpg")
    write_openpose_frame(home, 8)
    np.save("keypoints.npy", [standing_keypoints("coco17")] * 2)


@pytest.fixture
def opencv():
    """A stand-in, whose camera gives two pictures."""
    reads = iter([(True, astronaut()[..., ::-1])] * 2 + [(False, None)])
    camera = SimpleNamespace(read=partial(next, reads))
    return SimpleNamespace(VideoCapture=lambda index: camera)


@pytest.fixture
def licensed(home):
    write_3dhp(write_h36m(home / "DIR", ["S1", "S5", "S9"], ["Eating"], CAMERAS[:1], frames=4))
    (home / "h36ma.txt").write_text("/S9/Eating 1.54138969/4.jpg\n")
    hrnet = build_network().state_dict()
    hrnet["final_layer.weight"].zero_(), hrnet["final_layer.bias"].fill_(0.5)
    torch.save({"net": hrnet}, home / "fine_HRNet.pt")
    torch.save(hrnet, home / "pose_hrnet_w32_256x256.pth")
    theirs = Straightforward(DiffPose(configure("paper"))).state_dict() | {"betas": torch.zeros(25)}
    torch.save({"model": theirs}, home / "model-700.pt")
    row = {"subject": "S9", "action": "Eating", "subaction": "1", "cam": CAMERAS[0], "hardsubset": True}
    row |= {"heatmap": np.full((16, 64, 64), 0.5), "gt_3d": np.random.default_rng(0).normal(0, 300, (3, 17))}
    shutil.copy(
        write_authors_file(home / "H36M_dataset.h5", "h36m", {"test": [row]}), home / "H36M_dataset_orig_hrnet.h5"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_notebook_parameters_exist(page):
    for notebook, *settings in commands(page, "papermill"):
        assert set(settings[1::3]) <= set(inspect_notebook(str(ROOT / notebook))), settings


def has_examples(page):
    return any([commands(page, "diffpose"), commands(page, "papermill"), blocks(page, "python")])


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.stem not in WITH_THEIR_OWN_TEST and has_examples(page)],
    ids=lambda page: page.name,
)
def test_any_other_page(pictures, page):
    """A new page is run as soon as it exists. Files that it names need stand-ins in a fixture."""
    for arguments in commands(page, "diffpose"):
        status, output = diffpose_here(*small_command(arguments))
        assert status == 0, output
    for arguments in commands(page, "papermill"):
        run_notebook(arguments)
    run_examples(page)


def test_the_first_page(home, pictures):
    for arguments in commands("README.md", "diffpose"):
        assert "1 person" in run_diffpose(*arguments)
    for arguments in commands("README.md", "papermill"):
        run_notebook(arguments)
    assert run_examples("README.md")["person"].hypotheses.shape == (200, 17, 3) and (home / "pose.png").exists()
    assert (home / "walk.bvh").exists()
    assert list(home.glob("outputs/paper-*/metrics/*/summary.csv"))


def test_the_photos_page(home, pictures):
    for arguments in commands("docs/photos.md", "diffpose"):
        run_diffpose(*arguments)
    assert (home / "results/photo.jpg.png").exists() and (home / "results/beach.jpg.png").exists()
    assert run_examples("docs/photos.md")["frame"].source == "holiday/beach.jpg"
    assert pd.read_csv(home / "walk.csv")["frame"].tolist() == [7]


def test_the_video_page(home, sequences, opencv, monkeypatch):
    for arguments in commands("docs/video.md", "diffpose"):
        assert "1 person" in run_diffpose(*arguments)
    written = {path.name for path in home.glob("outputs/predictions/*.*")}
    assert {f"{name}.{end}" for name in ("walk.mp4", "frames.frames") for end in ("mp4", "png", "csv")} <= written
    assert (home / "results/walk.mp4.bvh").exists() and (home / "results/walk.mp4.html").exists()
    *examples, webcam = blocks("docs/video.md", "python")
    names = {}
    exec("\n".join(examples), names)
    assert names["track"].frames.tolist() == [0, 1, 2] and (home / "walk.bvh").exists()
    monkeypatch.setitem(sys.modules, "cv2", opencv)  # no sooner, or libraries that look for OpenCV would find it
    exec(webcam, names)
    assert names["frame"].number == 1 and len(names["frame"].people) == 1


def test_the_formats_page():
    assert len(run_examples("docs/formats.md")["table"]) == 2


def test_the_training_page(home):
    page = "docs/training.md"
    for arguments in commands(page, "papermill"):
        run_notebook(arguments, **{"steps": 2, "changes": TINY} if "train" in arguments[0] else {})
    for arguments in commands(page, "diffpose"):
        start = ["--start", *home.glob("outputs/fast-demo-seed3-*")] if "--start" in arguments else []
        run_diffpose(*small_command(arguments), *start)
    assert len(list(home.glob("outputs/fast-*/weights.safetensors"))) == 3  # the first two lines are one run


@pytest.mark.slow
def test_the_training_page_on_two_processes(home):
    for arguments in commands("docs/training.md", "torchrun"):
        run("torchrun", "--local-addr", "127.0.0.1", *small_command(arguments))
    (weights,) = home.glob("outputs/fast-*/weights.safetensors")
    assert list(weights.parent.glob("metrics/*/summary.csv"))


def test_the_results_page(home):
    for arguments in commands("docs/results.md", "papermill"):
        run_notebook(arguments)
    assert len(list(home.glob("outputs/*/metrics/*/summary.csv"))) == 2


def test_the_rivals_page(home, monkeypatch):
    monkeypatch.setitem(DATASETS, "cmu", DATASETS["demo"])
    monkeypatch.setattr(sweeps, "run_jobs", lambda jobs, *_: [job() for job in jobs[:1]])  # test_studies.py has all
    monkeypatch.setattr(methods, "score_method", partial(score_method, frames=2, curve_hypotheses=2, curve_frames=1))
    ablate, figures = commands("docs/rivals.md", "papermill")
    small = {"changes": "width=16, batch_size=2, calibrate=false"}
    run_notebook(ablate, **small)
    assert "ece" in run_examples("docs/rivals.md")["scores"].summary
    run_notebook(figures, **small)
    table = pd.read_csv(*home.glob("outputs/figures/rivals-demo-*/methods.csv"))
    assert set(table["method"]) == {"MDN", "Any heading"}


def test_reproducing_the_paper(home, licensed, monkeypatch):
    first, *others = commands("docs/licensed-data.md", "papermill")
    with monkeypatch.context() as patch:
        patch.delenv("MPLBACKEND")  # so that the notebook shows its picture
        run_notebook(first, launch=True)
    for arguments in others:
        run_notebook(arguments)
    assert len(list(home.glob("data/h36m-original/*.npy"))) == 6
    executed = nbformat.read(next(home.glob("outputs/notebooks/prepare-*")), 4)
    assert "image/png" in executed.cells[-1].outputs[0].data
    assert run_examples("docs/licensed-data.md", PATH=None)["data"].name == "h36m"
    for arguments in commands("docs/reproducing.md", "papermill"):
        if "h36m" in arguments or "3dhp" in arguments:
            runs = sorted(home.glob("outputs/paper-h36m-*"))
            named = {"run": runs[0]} if "RUN_FOLDER" in arguments else {}
            run_notebook(arguments, **named, **{"hypotheses": 201} if "hypotheses" in arguments else {})

    h36m, dhp = (pd.read_csv(*home.glob(f"outputs/figures/paper-{name}-*/detector.csv")) for name in ("h36m", "3dhp"))
    ours = h36m[h36m["method"].str.startswith("ours")]
    assert set(ours["protocol"]) == {"h36m", "h36ma"} and "DiffPose (published)" in set(h36m["method"])
    assert set(ours["method"]) == {f"ours, hrnet-{kind}, INCOMPLETE" for kind in ("finetuned", "original")}
    assert "Eating" in next(home.glob("outputs/paper-h36m-*/metrics/h36m-*/groups.csv")).read_text()
    written = {path.name for path in home.glob("outputs/figures/paper-h36m-*/*")}
    assert {"detector.md", "detector.tex", "hypothesis-count.png", "gallery.png"} <= written
    assert "3dhp" in set(dhp["protocol"]) and list(home.glob("outputs/authors-model-700-*/metrics/*/summary.csv"))


def test_the_speed_page(home):
    (arguments,) = commands("docs/speed.md", "papermill")
    run_notebook(arguments, launch=True, groups="metrics", seconds=0)
    assert pd.read_csv(home / "outputs/benchmark-cpu-metrics.csv")["speed_up"].notna().sum() == 2


def test_retraining_the_shipped_model(home, shared):
    (home / "data").mkdir()
    (home / "data/cmu-asfamc.zip").symlink_to(shared / "mocap/cmu-asfamc.zip")
    footage, render, training, calibrate, assess = commands("docs/model-card.md", "papermill")
    assert footage[0] == "nbs/footage.ipynb"  # test_ways_in.py launches it
    data, sized = {"data": home / "data"}, {"changes": "width=32, embedding_width=32, batch_size=64, calibrate=false"}
    run_notebook(render, **data, train=8, val=4, test=24)
    run_notebook(training, **data, **sized)
    first = next(home.glob("outputs/shipped-wide-*"))
    run_notebook(training, **data, **sized, preset="shipped-tuned", start=first)
    assert calibrate[0] == "nbs/calibrate.ipynb"  # it needs a trained model, and runs with the notebooks' tests
    (tuned,), (photos,) = home.glob("outputs/shipped-tuned-*"), shared.glob("photos/*.json")
    run_notebook(assess, **data, run=tuned, photos=photos, examples=2)
    assert len(list(home.glob("outputs/assessment/*.csv"))) == 3


def test_the_architecture_page(monkeypatch):
    names = run_examples("docs/architecture.md")
    monkeypatch.setitem(NETWORKS, "mean", Network)
    monkeypatch.setitem(EMBEDDINGS, "mean", names["MeanEmbedding"])
    monkeypatch.setitem(DATASETS, "turning", lambda data, config: names["Turning"]())
    changes = "embedding=mean, width=32, blocks=1, batch_size=8, calibrate=false"
    finished = train(configure("fast", changes, steps=200), Data("turning"))
    assert evaluate(finished.folder).scores.summary["mpjpe"][0] < 50


def test_the_studies(home):
    lines = commands("docs/reproducing.md", "papermill")
    first, *others, figures = (line for line in lines if not {"h36m", "3dhp", "slurm"} & set(line))
    run_notebook(first, launch=True, parallel=2)
    for arguments in others:
        run_notebook(arguments, parallel=2)
    run_notebook(figures, launch=True)
    (folder,) = home.glob("outputs/figures/study-demo-*")
    assert pd.read_csv(folder / "components.csv")["variant"].nunique() == 10
    assert {"candidates-count", "steps-count", "diversity", "gallery"} <= {path.stem for path in folder.glob("*.png")}
