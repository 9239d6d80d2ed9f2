"""The whole model on a known posterior: an arm points at the camera 7 times in 10, and otherwise away."""

import torch

from diffpose.candidates import Candidates
from diffpose.config import configure
from diffpose.data.dataset import Batch, Dataset
from diffpose.model.heads.base import TOY_SHARE, check_toy, toy_poses
from diffpose.observation import Observation
from diffpose.training.trainer import Trainer

POSES = toy_poses()
SEEN = Observation(Candidates(POSES[:1, 1:, None, :2] / 32 + 32, torch.ones(1, 16, 1)))  # the same for both


class Toy(Dataset):
    name, detector, on_disk = "toy", "simulated", False

    def examples(self, count, request, generator):
        away = torch.rand(count, generator=generator) > TOY_SHARE
        return Batch(SEEN[torch.zeros(count, dtype=torch.long)], POSES[away.long()])

    def split(self, name):
        return None


def test_training_gives_both_modes_in_their_shares():
    """Each head's chapter has this toy too, without the embedding and the trainer."""
    small = "width=64, embedding_width=8, embedding_blocks=1, attention_layers=0, batch_size=128, learning_rate=0.01"
    trainer = Trainer(configure("fast", f"{small}, sampling_steps=1", steps=600), Toy(), torch.device("cpu"))
    for _ in range(600):
        trainer.advance()
    check_toy(trainer.model.eval().sample(SEEN, n=2000)[0, :, 13, 2], tolerance=0.07)
