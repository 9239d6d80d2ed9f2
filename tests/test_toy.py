"""A problem whose posterior is known: an arm points at the camera 7 times in 10, and otherwise away."""

import pytest
import torch

from diffpose.candidates import Candidates
from diffpose.config import configure
from diffpose.data.dataset import Batch, Dataset
from diffpose.geometry import from_bones, standing_pose, to_bones
from diffpose.training.trainer import Trainer


def reaching(sign):
    bones = to_bones(standing_pose())
    bones[11:13] = torch.tensor([[0, 0, -282.0], [0, 0, -248]]) * sign
    return from_bones(bones)


POSES = torch.stack([reaching(1), reaching(-1)])
SEEN = Candidates(POSES[:1, 1:, None, :2] / 32 + 32, torch.ones(1, 16, 1))  # the same for both


class Toy(Dataset):
    name, detector, on_disk = "toy", "simulated", False

    def examples(self, count, request, generator):
        away = torch.rand(count, generator=generator) < 0.3
        return Batch(Candidates(*(part.expand(count, *part.shape[1:]) for part in SEEN)), POSES[away.long()])

    def split(self, name):
        return None


@pytest.mark.parametrize(
    "process", ["kind=energy", "kind=flow, sampling_steps=64, width=96", "kind=ddpm, sampling_steps=25, target=clean"]
)
def test_both_modes_come_back_in_their_shares(process):
    small = "width=64, blocks=2, embedding_width=8, embedding_blocks=1, batch_size=128, draws=2, learning_rate=0.01"
    trainer = Trainer(configure("fast", f"{small}, {process}", steps=600), Toy(), torch.device("cpu"))
    for _ in range(600):
        trainer.advance()
    depth = trainer.model.eval().sample(SEEN, n=2000)[0, :, 13, 2]
    assert (depth < -400).float().mean().item() == pytest.approx(0.7, abs=0.07)
    assert (depth > 400).float().mean().item() == pytest.approx(0.3, abs=0.07)
