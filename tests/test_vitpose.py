"""ViTPose with small random weights, against transformers' own preprocessing and decoding."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from skimage import data

import diffpose
from diffpose.detectors.base import HEAT_FLOOR, peak_cells
from diffpose.detectors.detr import DETR
from diffpose.detectors.vitpose import ViTPose
from diffpose.support.errors import InputError

BOXES = np.array([[20.0, 15, 365, 500], [100, 200, 480, 300]])  # one tall and one wide
CORNERS_AND_SIZES = [[[20.0, 15, 345, 485], [100, 200, 380, 100]]]


def save_random_network(folder, experts=1, joints=17):
    from transformers import VitPoseBackboneConfig, VitPoseConfig, VitPoseForPoseEstimation, VitPoseImageProcessor

    backbone = VitPoseBackboneConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_experts=experts,
        part_features=8,
        out_indices=[1],
    )
    torch.manual_seed(0)
    network = VitPoseForPoseEstimation(VitPoseConfig(backbone_config=backbone, num_labels=joints))
    for weight in network.backbone.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    network.save_pretrained(folder)
    VitPoseImageProcessor().save_pretrained(folder)
    return network.eval()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vitpose")
    save_random_network(folder)
    return folder


@pytest.mark.parametrize("experts", [1, 6])
def test_heatmaps_are_those_of_transformers(tmp_path, experts):
    from transformers import VitPoseImageProcessor

    network = save_random_network(tmp_path, experts)
    inputs = VitPoseImageProcessor()(data.astronaut(), boxes=CORNERS_AND_SIZES, return_tensors="pt")
    expected = network(**inputs, dataset_index=torch.tensor([0, 0])).heatmaps.detach()
    for seen, maps in zip(ViTPose(tmp_path).detect(data.astronaut(), BOXES), expected, strict=True):
        warm = maps > 1.01 * HEAT_FLOOR
        assert warm.any() and torch.allclose(seen.heatmaps[..., 8:56][warm], maps[warm].clamp(max=1), atol=1e-5)
        assert not seen.heatmaps[..., 8:56][maps < 0].any() and not seen.heatmaps[..., :8].any()
        from_peak = seen.crop.to_pixels(peak_cells(seen.heatmaps)) - seen.keypoints
        assert from_peak[(seen.scores > 0) & (seen.scores < 1)].abs().max() < seen.crop.size / 60


@pytest.mark.parametrize("box", BOXES)
@pytest.mark.parametrize("spot", [(130, 230), (333, 281)])
def test_a_spot_goes_through_crop_heatmap_and_decoding_back_to_its_place(folder, box, spot):
    """The network is replaced by one whose heatmaps are its input, at a quarter of the size."""

    def show_input(module, arguments, outputs):
        red = torch.nn.functional.interpolate(arguments[0][:, :1], (64, 48), mode="bilinear", align_corners=True)
        outputs.heatmaps = (0.229 * red + 0.485).expand(-1, 17, -1, -1)

    rows, columns = np.mgrid[:512, :512]
    glow = 255 * np.exp(-((columns - spot[0]) ** 2 + (rows - spot[1]) ** 2) / (2 * 18**2))
    detector = ViTPose(folder)
    detector.network.register_forward_hook(show_input)
    (seen,) = detector.detect(glow.astype(np.uint8)[..., None].repeat(3, -1), box[None])

    weights = seen.heatmaps[0] / seen.heatmaps[0].sum()
    centroid = torch.stack([weights.sum(0), weights.sum(1)]) @ torch.arange(64.0)
    assert (seen.crop.to_pixels(centroid) - torch.tensor(spot)).norm() < 0.15 * seen.crop.size / 64
    assert (seen.keypoints - torch.tensor(spot)).norm(dim=-1).max() < 1 and seen.scores.min() > 0.9


def test_the_shipped_model_reads_it(folder):
    flipped = data.astronaut()[:, ::-1]
    flipped.flags.writeable = False
    people = diffpose.predict(flipped, boxes=BOXES, detector=ViTPose(folder), n=4)
    assert [bool(person.hypotheses.isfinite().all()) for person in people] == [True, True]
    assert ViTPose(folder).detect(flipped, np.empty((0, 4))) == []


def test_wrong_or_damaged_weights_are_refused(folder, tmp_path):
    with pytest.raises(InputError, match="cannot be read as a DetrForObjectDetection: its model_type is 'vitpose'"):
        DETR(folder)

    save_random_network(tmp_path, joints=14)
    with pytest.raises(InputError, match="does not give 17 finite heatmaps"):
        ViTPose(tmp_path).detect(data.astronaut(), BOXES)

    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    del tensors["head.conv.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="'head.conv.weight' is missing"):
        ViTPose(tmp_path)

    (tmp_path / "model.safetensors").write_bytes(b"half")
    with pytest.raises(InputError, match="cannot be read as a VitPoseForPoseEstimation"):
        ViTPose(tmp_path)
