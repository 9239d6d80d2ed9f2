import os
import runpy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from licensed_fixtures import StandIn
from PIL import Image
from torchvision.transforms import functional

from diffpose.detectors.hrnet import HRNet, build_network, cut, square_around
from diffpose.support.errors import InputError

IMAGE = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)


@pytest.fixture(scope="module")
def state():
    return build_network().state_dict()


def test_both_released_layouts_match_the_authors_output(shared, tmp_path):
    weights = runpy.run_path(shared / "parity/make_checkpoint.py")["state_dict"]("hrnet")
    expected = np.load(shared / "parity/expected.npz")["hrnet/heatmaps"]
    crop = torch.from_numpy(np.random.RandomState(0).standard_normal((1, 3, 255, 255))).float()
    for kind, saved in {"finetuned": {"net": weights}, "original": weights}.items():
        torch.save(saved, tmp_path / "weights.pt", _use_new_zipfile_serialization=kind == "finetuned")
        detector = HRNet(tmp_path / "weights.pt", device="cpu")
        assert detector.name == f"hrnet-{kind}"
        assert np.abs(detector.heatmaps(crop).numpy() - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.cuda
def test_the_gpu_is_used_and_agrees_with_the_cpu(shared, tmp_path):
    torch.save(runpy.run_path(shared / "parity/make_checkpoint.py")["checkpoint"]("hrnet"), tmp_path / "weights.pt")
    gpu, cpu = HRNet(tmp_path / "weights.pt"), HRNet(tmp_path / "weights.pt", device="cpu")
    found, expected = (detector.detect(IMAGE, [[10, 10, 60, 80]])[0].heatmaps for detector in (gpu, cpu))
    assert gpu.device.type == "cuda" and (found - expected).abs().max() < 0.02 * expected.abs().max()


@given(st.floats(-150, 150), st.floats(-150, 150), st.floats(0, 300), st.floats(2, 300))
def test_the_crop_is_what_pillow_and_torchvision_make(x, y, width, height):
    square = square_around(np.array([x, y, x + width, y + height]))
    assert np.abs(square[2:] - square[:2] - 1.2 * max(width, height)).max() <= 1.5
    padded = functional.to_tensor(Image.fromarray(IMAGE).crop(square.tolist()))
    normalised = functional.normalize(padded, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    expected = functional.resize(normalised, [255, 255], antialias=False)
    torch.testing.assert_close(cut(IMAGE, square), expected, atol=1e-3, rtol=0)


def test_detections_come_in_the_order_of_the_boxes_and_in_image_pixels():
    image, spots = np.zeros((100, 400, 3), np.uint8), [(330, 30), (45, 60), (150, 45), (260, 70)]
    for x, y in spots:
        image[y - 1 : y + 1, x - 1 : x + 1] = 255
    people = StandIn().detect(image, [[x - 10, y - 25, x + 15, y + 10] for x, y in spots])
    assert np.abs(np.array([person.keypoints[0].tolist() for person in people]) - spots).max() < 1.5
    assert StandIn().detect(image, np.empty((0, 4))) == []


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        (None, "finds no people"),
        ([[0, 0, 9]], "shape"),
        ([[9, 9, 0, 0]], "is not"),
        ([[0, 0, 1e5, 9]], "10000 pixels"),
        ([[0, 0, 1e7, 9]], "none beyond"),
    ],
)
def test_bad_boxes_are_refused(boxes, message):
    with pytest.raises(InputError, match=message):
        StandIn().detect(IMAGE, boxes)


def test_a_named_kind_is_recorded_with_a_warning_if_the_layout_disagrees(state, tmp_path, capsys):
    torch.save({f"module.{name}": tensor for name, tensor in state.items()}, tmp_path / "parallel.pt")
    assert HRNet(tmp_path / "parallel.pt", "hrnet-finetuned").name == "hrnet-finetuned"
    assert "laid out like the hrnet-original" in capsys.readouterr().err


def test_bad_weight_files_are_refused_by_name_and_cause(state, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"net": MakesAFolder()}, tmp_path / "code.pt")
    torch.save(state | {"final_layer.weight": torch.zeros(17, 32, 1, 1)}, tmp_path / "coco.pt")
    torch.save({"step": 1, "model": {}}, tmp_path / "diffpose.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "coco.pt").read_bytes()[:1_000_000])
    (tmp_path / "pointer.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    causes = {"code": "could run code", "coco": r"shape \(17, 32", "diffpose": "conv1.weight' is missing"}
    for name, cause in (causes | {"cut": "zip archive", "pointer": "Git LFS", "absent": "No such file"}).items():
        with pytest.raises(InputError, match=f"{name}.pt: cannot be read as HRNet-W32 weights.*{cause}"):
            HRNet(tmp_path / f"{name}.pt")
    assert not (tmp_path / "ran").exists()
