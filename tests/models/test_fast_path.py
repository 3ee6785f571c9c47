"""The check at load must pass what the fast path computes right, and nothing else."""

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from outrider.models.fast_path import Obstacle, enter_fast_path


def build(family, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **tiny.TOKENS | tiny.SHAPE | changes)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def check(model):
    return enter_fast_path(model, tiny.make_tokenizer())


def test_a_window_far_beyond_the_checks_input_is_read_from_the_mask():
    found = check(
        build("qwen2", **tiny.WINDOWS | {"sliding_window": 4096}, use_sliding_window=True)
    )
    assert [shape.layer.window for shape in found.attention] == [4096, None]


def test_it_finds_what_follows_the_lm_head():
    assert check(build("granite", logits_scaling=8.0)).head == (0.125, None)
    assert check(build("gemma2", head_dim=8, final_logit_softcapping=30.0)).head == (1.0, 30.0)


def test_it_finds_the_linear_layers_that_share_an_input():
    names = [[name.rpartition(".")[2] for name in each] for each in check(build("llama")).siblings]
    assert names == 2 * [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]]


def leak(_, __, output):
    return output + 1e-6 * output.roll(1, dims=1)


def by_row(_, __, output):
    return output + torch.arange(output.shape[1])[:, None] * torch.linspace(-1, 1, output.shape[2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("fault", "reason"), [(leak, "mix outside"), (by_row, "differ")])
def test_a_model_that_packing_would_change_is_left_as_it_was(fault, reason, dtype):
    model = build("llama", dtype)
    model.model.layers[1].mlp.register_forward_hook(lambda *a: fault(*a).to(dtype))
    tokens = torch.tensor(np.arange(4, 24).reshape(2, 10))
    before = model(tokens).logits
    with pytest.raises(Obstacle, match=reason):
        check(model)
    assert model(tokens).logits.equal(before)


def test_other_changes_to_the_logits_are_an_obstacle():
    model = build("llama")
    model.register_forward_hook(lambda _, __, out: type(out)(logits=out.logits.clamp(min=-9)))
    with pytest.raises(Obstacle, match="more to its logits"):
        check(model)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        (
            "llama4_text",
            {"head_dim": 8, "intermediate_size_mlp": 16, "num_local_experts": 2},
            "mask",
        ),
        ("gemma3_text", {"head_dim": 8, "use_bidirectional_attention": True}, "mask"),
        ("gpt_oss", {"head_dim": 8, "num_local_experts": 4}, "s_aux"),
        (
            "bamba",
            {"mamba_n_heads": 4, "mamba_d_state": 4, "attn_layer_indices": [1]},
            "mix outside",
        ),
    ],
)
def test_real_families_that_need_more_are_refused_with_the_reason(family, changes, reason):
    with pytest.raises(Obstacle, match=reason):
        check(build(family, **changes))
