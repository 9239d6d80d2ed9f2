import hashlib
import json
import os
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import tables
import torch
from licensed_fixtures import write_authors_file

from diffpose.data.dataset import Request
from diffpose.data.licensed import h36m, open_licensed
from diffpose.support.errors import InputError

LISTED = b"/S9/Eating 1.54138969/8.jpg\n"
SUBJECTS = {"train": (1, 5, 6, 7, 8), "test": (9, 11)}


def example(subject, frame):
    """What the stored fixture and the authors' file hold: a peak at x = frame, y = subject, and a pose to match."""
    heatmaps = np.zeros((16, 64, 64), np.float16)
    heatmaps[:, subject, frame] = 1
    return heatmaps, np.arange(17, dtype="f4")[:, None] * np.float32([frame, subject, 1])


def authors_row(subject, frame):
    heatmaps, pose = example(subject, frame)
    labels = {"subject": f"S{subject}", "action": "Eating", "subaction": "1", "cam": "54138969", "frame_orig": frame}
    return labels | {"heatmap": heatmaps, "gt_3d": (pose + 4000).T, "hardsubset": (subject, frame) == (11, 3)}


@pytest.fixture(autouse=True)
def served(tmp_path, monkeypatch):
    """The published frame list, on a loopback server."""
    (folder := tmp_path / "served").mkdir()
    (folder / "list").write_bytes(LISTED)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(h36m, "FRAME_LIST_URL", f"http://127.0.0.1:{server.server_port}/list")
        monkeypatch.setattr(h36m, "FRAME_LIST_SHA256", hashlib.sha256(LISTED).hexdigest())
        yield folder / "list"
        server.shutdown()


@pytest.fixture
def store(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "fixtures/store-v1.zip", tmp_path / "store")
    return tmp_path / "store"


@pytest.fixture
def authors(tmp_path):
    rows = {split: [authors_row(s, frame) for s in SUBJECTS[split] for frame in (3, 7, 11)] for split in SUBJECTS}
    return write_authors_file(tmp_path / "H36M.h5", "h36m", rows)


@pytest.fixture(params=["store", "authors"])
def path(request):
    return request.getfixturevalue(request.param)


def draw(data, seed=0, count=70, device="cpu", **request):
    return data.examples(count, Request(**request), torch.Generator(device).manual_seed(seed))


def test_a_version_1_store_and_an_authors_file_give_their_rows(path):
    data = open_licensed("h36m", path)
    split = data.split("test")
    heatmaps, poses = split.read(np.array([4, 0, 4]))
    assert data.detector == "hrnet-finetuned" and data.split("val") is None and heatmaps.dtype == torch.float32
    assert split.table.id.tolist() == [f"S{s}/Eating/1/54138969/{frame}" for s in (9, 11) for frame in (3, 7, 11)]
    for index, (subject, frame) in enumerate([(11, 7), (9, 3), (11, 7)]):
        np.testing.assert_array_equal(heatmaps[index], example(subject, frame)[0])
        np.testing.assert_array_equal(poses[index], example(subject, frame)[1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_examples_pair_up_and_cover_the_training_rows_only(path, device):
    data = open_licensed("h36m", path)
    batch = draw(data, count=300, device=device, candidates=8)
    assert batch.observation.xy.shape == (300, 16, 8, 2) and batch.pose.device.type == device
    assert torch.equal(batch.observation.xy[:, 0, 0], batch.pose[:, 1, :2])
    assert set(map(tuple, batch.pose[:, 1, :2].tolist())) == {(f, s) for s in SUBJECTS["train"] for f in (3, 7, 11)}
    assert draw(data, device=device, candidates=0).observation.heatmaps.shape == (70, 16, 64, 64)


def test_examples_depend_on_the_generator_alone_in_any_thread(path):
    data = open_licensed("h36m", path)
    with ThreadPoolExecutor(4) as threads:
        first, other, *again = threads.map(partial(draw, data), [0, 1, 0, 0])
    assert not torch.equal(first.pose, other.pose)
    assert all(torch.equal(first.pose, b.pose) and torch.equal(first.observation.xy, b.observation.xy) for b in again)


def test_a_large_request_holds_few_heatmaps_at_once(store):
    data = open_licensed("h36m", store)
    tracemalloc.start()
    draw(data, count=1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * 2**17


def test_held_out_subjects_never_reach_training(path):
    data = open_licensed("h36m", path, validation=True)
    assert set(draw(data).pose[:, 1, 1].tolist()) == {1, 6, 7}
    assert data.split("val").read(np.array([0]))[1][0, 1].tolist() == [3, 5, 1]
    assert data.fingerprint != open_licensed("h36m", path).fingerprint


def test_the_fingerprint_survives_a_move(path, tmp_path):
    before = open_licensed("h36m", path).fingerprint
    assert open_licensed("h36m", path.rename(tmp_path / "moved")).fingerprint == before


def ambiguous(path, **options):
    protocols = open_licensed("h36m", path, **options).split("test").protocols()
    return {protocol.name: protocol.rows.tolist() for protocol in protocols}.get("h36ma")


def test_an_authors_file_has_its_own_h36ma_flags_unless_a_list_is_named(authors, served, capsys):
    assert ambiguous(authors) == [3] and "1 of H36MA's 8,740 frames" in capsys.readouterr().err
    assert ambiguous(authors, frame_list=served) == [1]
    with pytest.raises(InputError, match="absent.txt: cannot be read as the H36MA frame list"):
        ambiguous(authors, frame_list="absent.txt")


def test_the_frame_list_is_downloaded_once_and_checked(store, served, home, capsys):
    served.write_bytes(LISTED[:10])
    assert ambiguous(store) is None and not (home / "data/h36ma.txt").exists()
    assert "H36MA is not scored" in (warning := capsys.readouterr().err) and "arrived damaged" in warning
    served.unlink()
    assert ambiguous(store) is None and "Save that file as" in capsys.readouterr().err
    served.write_bytes(LISTED)
    assert ambiguous(store) == [1]
    served.unlink()
    assert ambiguous(store) == [1]


def test_the_authors_3dhp_file_even_when_compressed(tmp_path):
    heatmaps, pose = example(1, 2)
    rows = [{"subject": f"TS{n}", "action": f"TS{n}", "heatmap": heatmaps, "gt_3d_uni": pose.T.ravel()} for n in (1, 5)]
    path = write_authors_file(tmp_path / "3DHP.h5", "3dhp", {"test": rows}, tables.Filters(1))
    data = open_licensed("3dhp", path, detector="hrnet-original")
    split = data.split("test")
    assert data.detector == "hrnet-original" and split.protocols()[-1].rows.tolist() == [1]
    np.testing.assert_array_equal(split.read(np.array([1]))[1][0], pose)
    with pytest.raises(InputError, match="no training examples.*train on h36m"):
        draw(data)
    with pytest.raises(InputError, match="holds 3dhp, not h36m"):
        open_licensed("h36m", path)


@pytest.mark.parametrize("size", [0, 50, 200_000])
def test_truncated_files_are_refused(store, authors, size):
    for file, path in [(next(store.glob("S9*.npy")), store), (authors, authors)]:
        os.truncate(file, size)
        with pytest.raises(InputError, match=file.name):
            open_licensed("h36m", path)


def test_other_faults_are_refused_with_their_cause(store, tmp_path):
    def refused(path, cause):
        with pytest.raises(InputError, match=cause):
            open_licensed("h36m", path)

    refused(None, "no heatmap store or HDF5 file at .*data/h36m")
    row = authors_row(9, 3) | {"heatmap": np.full((16, 64, 64), np.nan)}
    refused(write_authors_file(tmp_path / "nan.h5", "h36m", {"test": [row]}), "row 0 of /dataset/testset is not finite")
    refused(write_authors_file(tmp_path / "other.h5", "h36m", {}), "no table /dataset/testset")
    next(store.glob("S9*.npy")).unlink()
    refused(store, "unfinished: it has 6 of 7")
    (store / "store.json").write_text(json.dumps({"format": 2}))
    refused(store, "has format 2, and this release of diffpose reads format 1")
    os.truncate(store / "store.json", 5)
    refused(store, "store.json: cannot be read")
