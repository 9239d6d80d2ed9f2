"""A few numbers that the authors' code (commit 7750c9f) gives for the inputs made here. Any clone can check them."""

import numpy as np
import torch
from torch.testing import assert_close

from diffpose.config import DDPMSettings
from diffpose.metrics import score
from diffpose.model.heads.ddpm import DDPM
from diffpose.model.heads.schedule import CosineSchedule, cosine_betas

STEPS = [0, 1, 12, 23, 24]
COORDINATES = [0, 17, 47]
BETAS = [0.005430022, 0.01317688, 0.1186612, 0.7490261, 0.999]
POSTERIOR_VARIANCES = [0.0, 0.003860231, 0.1049028, 0.7403165, 0.9951267]
PREDICTED_NOISE = [
    [-0.45809, -0.92612, 0.12666],
    [-0.74639, -0.27271, -0.10397],
    [0.90905, 0.40813, 0.05244],
    [-0.15503, 0.19486, 0.2167],
    [-0.50254, 0.60153, 0.09909],
]
STEP_MEANS = [
    [-1.72069, 1.10097, 0.34912],
    [-1.5516, -1.02459, 0.01317],
    [-0.23773, -1.33368, -0.47573],
    [3.83253, -1.37619, 0.69953],
    [1.90394, -1.87775, -1.87804],
]
METRICS = {
    "mpjpe": [109.449, 98.084, 458.844],
    "pa_mpjpe": [84.872, 75.481, 247.68],
    "pck": [78.571, 92.857, 28.571],
    "cps": [163.5, 190.5, 0.0],
    "symmetry": [328.268, 309.232, 310.705],
}


def normal(seed, *shape):
    """NumPy's legacy generator, whose stream never changes."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(shape)).float()


def untrained_head():
    head = DDPM(DDPMSettings(), 2048).requires_grad_(False)
    for seed, (_, weight) in enumerate(sorted(head.denoiser.named_parameters())):
        weight.copy_(0.02 * normal(seed, *weight.shape))
    return head


def denoiser_inputs():
    return normal(100, len(STEPS), 48), normal(101, len(STEPS), 2048)


def poses():
    """Hypotheses `(3, 5, 17, 3)` and their truths. The last example has only mirrored ones."""
    truth = 300 * normal(102, 3, 17, 3)
    hypotheses = truth[:, None] + 60 * normal(103, 3, 5, 17, 3)
    hypotheses[-1, ..., 2] *= -1
    return hypotheses - hypotheses[:, :, :1], truth - truth[:, :1]


def test_the_schedule():
    variances = [CosineSchedule(25).posterior(step, step - 1).std ** 2 for step in STEPS]
    np.testing.assert_allclose(cosine_betas(25)[STEPS], BETAS, rtol=1e-5)
    np.testing.assert_allclose(variances, POSTERIOR_VARIANCES, rtol=1e-5)


def test_a_denoiser_call_and_its_reverse_step():
    head = untrained_head()
    for row, (step, noisy, condition) in enumerate(zip(STEPS, *denoiser_inputs())):
        noise = head.denoiser(noisy, step, head.denoiser.context(condition))
        mean = head.schedule.posterior(step, step - 1).mean(head.implied_clean(noisy, step, noise), noisy)
        assert_close(noise[COORDINATES], torch.tensor(PREDICTED_NOISE[row]), atol=1e-4, rtol=0)
        assert_close(mean[COORDINATES], torch.tensor(STEP_MEANS[row]), atol=2e-4, rtol=0)


def test_the_metrics():
    table = score(*poses())
    for name, expected in METRICS.items():
        np.testing.assert_allclose(table[name], expected, atol=2e-3, err_msg=name)
