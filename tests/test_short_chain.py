"""A DDPM's shortened chain, and the kernels under a limit on the instruction set."""

import pytest
import torch
from torch import nn

from diffpose.config import DDPMSettings, configure
from diffpose.model.heads.ddpm import DDPM
from diffpose.model.kernels import cpu_has
from diffpose.model.model import DiffPose

MEAN = 2.0
DEVIATION = 0.8


class GaussianDenoiser(nn.Module):
    """The best prediction of the noise for Gaussian data, off by `error`."""

    def __init__(self, alpha_bar, error):
        super().__init__()
        self.alpha_bar = alpha_bar
        self.error = error

    def forward(self, noisy, step, context):
        alpha_bar = self.alpha_bar[step]
        variance = alpha_bar * DEVIATION**2 + 1 - alpha_bar
        return (1 - alpha_bar) ** 0.5 * (noisy - alpha_bar**0.5 * MEAN) / variance + self.error * noisy.roll(1).sign()


def drawn(steps, error=0.0, count=20_000):
    head = DDPM(DDPMSettings(width=8), condition_size=1)
    head.denoiser = GaussianDenoiser(head.schedule.alpha_bar, error)
    noise = torch.randn(steps, 20_000, generator=torch.Generator().manual_seed(0))
    *_, last = head.chain(None, noise[:, :count], steps)
    return last


@pytest.mark.parametrize("error", [0, 0.1])
@pytest.mark.parametrize("steps", [6, 8, 12, 24])
def test_a_short_chain_keeps_the_whole_ones_mean_and_at_least_its_spread(steps, error):
    whole = drawn(25, error)
    short = drawn(steps, error)
    assert short.mean().item() == pytest.approx(whole.mean().item(), abs=0.05 * DEVIATION)
    assert 0.98 * whole.std() < short.std() < 1.05 * DEVIATION


@pytest.mark.parametrize("error", [0, 0.1])
@pytest.mark.parametrize("steps", [12, 24])
def test_with_short_strides_the_spread_is_the_whole_chains(steps, error):
    assert drawn(steps, error).std().item() == pytest.approx(drawn(25, error).std().item(), rel=0.07)


def test_a_hypothesis_does_not_depend_on_the_others():
    torch.testing.assert_close(drawn(6, count=1), drawn(6)[:1])


@pytest.mark.parametrize(("steps", "draws"), [(None, 50), (16, 26), (2, 16)])
def test_hypotheses_take_turns_with_their_own_images_candidates(steps, draws, monkeypatch):
    contexts = []
    chain = DDPM.chain
    monkeypatch.setattr(DDPM, "chain", lambda self, *given: contexts.append(given[0]) or chain(self, *given))
    model = DiffPose(configure("paper", "width=16"))
    poses = model.sample(torch.rand(2, 16, 64, 64), n=50, steps=steps, precision="float32")
    (context,) = contexts
    assert [len(of_image.unique(dim=0)) for of_image in context[0]] == [draws, draws]
    assert len(context[0].flatten(0, 1).unique(dim=0)) == 2 * draws
    assert len(poses[0].unique(dim=0)) == 50


@pytest.mark.parametrize(
    ("onednn", "aten", "expected"),
    [
        ("ALL", "AVX512", [True, True, True]),
        ("avx512_core_bf16", "AVX512", [True, True, False]),
        ("AVX2", "AVX512", [False, False, False]),
        ("ALL", "AVX2", [False, False, False]),
    ],
)
def test_instructions_that_are_ruled_out_count_as_absent(onednn, aten, expected, monkeypatch):
    features = ["avx512_vnni", "avx512_bf16", "amx_tile"]
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True), raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: aten)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", onednn)
    assert [cpu_has.__wrapped__(feature) for feature in features] == expected
