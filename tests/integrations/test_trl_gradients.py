"""Our losses against TRL's, on the same rollouts in fp32.

The reference, the old and the current weights all differ, so that the ratio and the KL are not 1
and 0. TRL computes its own advantages, old log-probs and reference log-probs.
"""

from zlib import crc32

import numpy as np
import pytest
import tiny
import torch
from in_trl import GROUP, TRAIN, config
from trl import GRPOTrainer
from trl.rewards import get_soft_overlong_punishment

from outrider import Group, Problem, Rollout, Verdict
from outrider.functional import estimators
from outrider.training.learner import Learner
from outrider.training.loss import FixedLogprobs

LIMIT = 10
IN_TRL = {
    "grpo": {"loss_type": "grpo"},
    "dr-grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"}
    | {"epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.2},
}
IN_OUTRIDER = {"cispo": {"cispo": {"cap": 1.2}}}  # low enough to bind here
PROMPTS = ["1 + 1 =", "what is 12 + 345?", "7"]
REWARDS = [1, 0, 0, 0, 1, 1, 0.25, 0, 0, 1, 1, 1]
LENGTHS = [3, 10, 1, 6, 9, 2, 5, 10, 4, 7, 9, 8]
RNG = np.random.default_rng(0)
RESPONSES = [[*tiny.random_tokens(RNG, n - 1).tolist(), tiny.EOS] for n in LENGTHS]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A model without attention dropout, which TRL applies even with `disable_dropout`."""
    return tiny.save_model(tmp_path_factory.mktemp("llama"), attention_dropout=0.0)


@torch.no_grad()
def move(model, seed):
    for name, weight in model.named_parameters():
        noise = torch.Generator().manual_seed(crc32(name.encode()) + seed)
        weight += 0.01 * torch.randn(weight.shape, generator=noise)


def gradient(model):
    return torch.cat([weight.grad.flatten() for _, weight in sorted(model.named_parameters())])


def trl_gradient(model, out, method, kl, **changes):
    rewards = [lambda **_: REWARDS]
    if method == "dapo":
        rewards.append(get_soft_overlong_punishment(LIMIT, LIMIT // 5))
    settings = IN_TRL[method] | {"beta": kl, "max_completion_length": LIMIT, "num_iterations": 2}
    settings |= {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
    trainer = GRPOTrainer(model, rewards, config(out, **settings | changes), TRAIN)
    trainer._generate_single_turn = lambda *_: (RESPONSES, None, None)
    trainer.current_gradient_accumulation_steps = 2
    trainer.model.train()
    move(trainer.model, 1)
    trainer._prepare_inputs([{"prompt": prompt} for prompt in PROMPTS for _ in range(GROUP)])
    move(trainer.model, 2)
    for micro_batch in trainer._buffered_inputs:
        trainer.compute_loss(trainer.model, micro_batch).backward()
    clipped = "cispo_clip_ratio" if method == "cispo" else "clip_ratio/region_mean"
    assert 0 < np.mean(trainer._metrics["train"][clipped]) < 1
    return gradient(trainer.model)


def our_gradient(model, name, kl):
    settings = {"max_new_tokens": LIMIT, "loss": {"kl": kl}, "token_budget": 40}
    name_with_estimator = name if name.endswith("grpo") else f"grpo+{name}"
    method = tiny.make_method(name_with_estimator, **settings | IN_OUTRIDER.get(name, {}))
    rollouts = [
        Rollout(
            **vars(tiny.completion(tokens)),
            text="",
            reward=reward,
            verdict=Verdict("correct" if reward == 1 else "wrong"),
        )
        for tokens, reward in zip(RESPONSES, REWARDS, strict=True)
    ]
    encode = tiny.make_tokenizer().encode
    groups = [
        Group(Problem(prompt, None, np.array(encode(prompt))), rollouts[i * GROUP :][:GROUP])
        for i, prompt in enumerate(PROMPTS)
    ]
    batch, _ = method.credit(groups)
    samples = [sample for group in batch.groups for sample in group]
    policy = tiny.load_policy(model)
    learner = Learner(policy, method.config, method.objective)
    reference = learner.score(samples) if kl else {}
    move(policy.model, 1)
    old = learner.score(samples)
    move(policy.model, 2)
    learner.accumulate(samples, batch.divisor, FixedLogprobs(old, reference))
    return gradient(policy.model)


def gap(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("kl", [0, 0.5])
@pytest.mark.parametrize("method", IN_TRL)
def test_the_gradient_is_trls(llama, tmp_path, monkeypatch, method, kl):
    theirs = trl_gradient(llama, tmp_path, method, kl, use_bias_correction_kl=False)
    as_shipped = gap(our_gradient(llama, method, kl), theirs)
    monkeypatch.setattr(estimators, "EPSILON", 1e-4)  # what TRL adds to the standard deviation
    with_trls_epsilon = gap(our_gradient(llama, method, kl), theirs)
    print(f"{method}, KL {kl}: {as_shipped:.1e}, and {with_trls_epsilon:.1e} with TRL's epsilon")
    assert as_shipped < 3e-4
    assert with_trls_epsilon < 1e-5


def test_trls_default_kl_has_another_gradient(llama, tmp_path):
    """docs/integrations.md says so, and tells the reader to switch its correction off."""
    ours, arguments = our_gradient(llama, "dr-grpo", 0.5), (llama, tmp_path, "dr-grpo", 0.5)
    assert gap(ours, trl_gradient(*arguments, use_bias_correction_kl=False)) < 1e-5
    assert gap(ours, trl_gradient(*arguments)) > 0.1
