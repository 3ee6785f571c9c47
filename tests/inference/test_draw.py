import numpy as np
import pytest
import torch

from outrider.config.sampling import SamplingParams
from outrider.inference.sampling import sample_tokens, uniforms


def draw(logits, rows, chances, temperature, top_p=1.0, top_k=0):
    params = SamplingParams(temperature=temperature, top_p=top_p, top_k=top_k)
    return sample_tokens(logits, rows, chances, params)


def test_uniforms_are_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # seed 1234567
    drawn = uniforms(np.full(3, 1234567), np.arange(3))
    assert drawn.tolist() == [(value >> 11) / 2**53 for value in published]


@pytest.mark.parametrize("vocabulary", [5, 128, 1000])
@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_an_even_grid_of_uniforms_reproduces_the_distribution(vocabulary, temperature):
    logits = 2 * torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(0))
    logits[0, [0, 3, -1]] = -torch.inf
    count = 50_000
    grid = np.append(np.arange(count - 1) / (count - 1), 1 - 2**-53)
    tokens, _, _ = draw(logits, np.zeros(count, int), grid, temperature)
    expected = (logits[0] / temperature).softmax(-1).numpy()
    shares = np.bincount(tokens, minlength=vocabulary) / count
    np.testing.assert_allclose(shares, expected, atol=2 / count)
    assert not shares[expected == 0].any()


def test_diverged_weights_are_an_error():
    with pytest.raises(FloatingPointError, match="diverged"):
        draw(torch.full((1, 9), torch.nan), np.zeros(1, int), np.array([0.5]), 1.0)


@pytest.mark.parametrize(("top_p", "top_k"), [(0.3, 0), (0.7, 0), (0.99, 0), (1.0, 5), (0.5, 9)])
def test_top_p_and_top_k_leave_what_transformers_leaves(top_p, top_k, monkeypatch):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    monkeypatch.setattr("outrider.models.logits.USUAL_NUCLEUS", 16)
    logits = torch.randn(1, 200, generator=torch.Generator().manual_seed(0)) * 2
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 200)(None, logits / 0.8))
    evenly = (np.arange(4000) + 0.5) / 4000
    tokens, _, _ = draw(logits, np.zeros(4000, int), evenly, 0.8, top_p, top_k)
    np.testing.assert_allclose(
        np.bincount(tokens, minlength=200) / 4000, kept.softmax(-1)[0], atol=5e-4
    )
