from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from outrider.algorithms.losses import Cispo, Gspo, Ppo
from outrider.algorithms.part import Part
from outrider.config.training import LoraConfig, TrainConfig
from outrider.errors import InputError
from outrider.models import tree_attention
from outrider.models.forward_passes import forward_passes
from outrider.training.learner import Learner
from outrider.training.loss import FixedLogprobs
from outrider.types import Batch, TrainingSample


def make_learner(policy, objective=None, **settings):
    defaults = {"model": "-", "data": "-", "out": "-", "token_budget": 1000}
    return Learner(policy, TrainConfig(**defaults | settings), objective or Ppo())


def flat(groups):
    return [example for group in groups for example in group]


def gradient(model):
    return torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None])


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def plain_loss(model, examples, divisor, anchors=None, temperature=1.0, kl=0.0, entropy=0.0):
    prompts, responses = [e.prompt for e in examples], [e.completion.tokens for e in examples]
    tables = tiny.plain_distributions(model, prompts, responses, temperature)
    total = 0
    for example, table in zip(examples, tables, strict=True):
        logp = tiny.chosen(table, example.completion.tokens)
        ratio = (logp - (torch.tensor(anchors.old[example]) if anchors else logp.detach())).exp()
        advantage = torch.tensor(example.advantage)
        loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        loss = loss - entropy * torch.distributions.Categorical(logits=table).entropy()
        if kl:
            gap = torch.tensor(anchors.reference[example]) - logp
            loss = loss + kl * (gap.exp() - gap - 1)
        total = total + (loss * torch.tensor(example.weight)).sum()
    return total / divisor


def assert_close(actual, expected, tolerance=1e-4):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("budget", [4, 40, 1000], ids=["checkpointed", "split", "whole"])
@pytest.mark.parametrize("family", [*tiny.FAST, *tiny.PLAIN])
def test_gradient_equals_a_padded_reference(model_of, family, budget, device, monkeypatch):
    monkeypatch.setattr(tree_attention, "TILE_QUERIES", {True: 4, False: 4})
    examples = flat(tiny.ragged_examples())
    policy = tiny.load_policy(model_of(family), device=device)
    assert policy.fast == (family in tiny.FAST), policy.obstacle
    learner = make_learner(policy, token_budget=budget, temperature=0.7)
    learner.logit_rows = 45
    loss = learner.accumulate(examples, 9, FixedLogprobs())

    reference = tiny.plain_model(model_of(family))
    expected = plain_loss(reference, examples, 9, temperature=0.7)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_close(gradient(policy.model), gradient(reference))


@pytest.mark.parametrize("budget", [4, 40, 1000])
@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
@pytest.mark.parametrize("terms", [{}, {"kl": 0.3}, {"entropy": 0.4}], ids=str)
def test_off_policy_losses_with_masks_equal_the_reference(model_of, family, budget, terms):
    rng = np.random.default_rng(1)
    examples = [
        replace(e, advantage=rng.normal(size=n), weight=rng.integers(0, 2, n) / n)
        for e in flat(tiny.ragged_examples())
        for n in [len(e.completion.tokens)]
    ]
    policy = tiny.load_policy(model_of(family))
    learner = make_learner(policy, token_budget=budget, temperature=1.3, loss=terms)
    learner.logit_rows = 7

    def shifted():
        return {e: p + rng.normal(0, 0.3, len(p)) for e, p in learner.score(examples).items()}

    anchors = FixedLogprobs(shifted(), shifted() if "kl" in terms else {})
    learner.accumulate(examples, 5, anchors)
    reference = tiny.plain_model(model_of(family))
    plain_loss(reference, examples, 5, anchors, 1.3, **terms).backward()
    assert_close(gradient(policy.model), gradient(reference))


def plain_gspo(logp, old, advantage):
    ratio = (logp - old).mean().exp()
    return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


def plain_cispo(logp, old, advantage):
    return -((logp - old).exp().clamp(max=1.5).detach() * advantage * logp).mean()


@pytest.mark.parametrize("budget", [4, 40, 1000])
@pytest.mark.parametrize("drift", [0, 0.5])
@pytest.mark.parametrize(
    ("objective", "plain"), [(Gspo(), plain_gspo), (Cispo(cap=1.5), plain_cispo)]
)
def test_gspo_and_cispo_equal_their_definitions(llama, objective, plain, drift, budget):
    rng = np.random.default_rng(2)
    examples = [
        replace(e, weight=1 / len(e.completion.tokens)) for e in flat(tiny.ragged_examples())
    ]
    policy = tiny.load_policy(llama)
    learner = make_learner(policy, objective, token_budget=budget)
    learner.logit_rows = 7
    old = {e: p + rng.normal(0, drift, len(p)) for e, p in learner.score(examples).items()}
    learner.accumulate(examples, 1, FixedLogprobs(old if drift else {}))

    reference = tiny.plain_model(llama)
    for e in examples:
        (table,) = tiny.plain_distributions(reference, [e.prompt], [e.completion.tokens])
        plain(tiny.chosen(table, e.completion.tokens), torch.tensor(old[e]), e.advantage).backward()
    assert_close(gradient(policy.model), gradient(reference))


def test_a_users_loss_sees_rollouts_without_advantage_but_not_gated_ones(llama):
    class Likelihood(Part):
        def loss(self, tokens, config):
            return -tokens.logprobs

    first, second, _ = tiny.ragged_examples()
    groups = [[replace(e, advantage=0.0) for e in first], [replace(e, weight=0.0) for e in second]]
    metrics = make_learner(tiny.load_policy(llama), Likelihood()).update(Batch(groups, 1))
    assert metrics["trained_rollouts"] == len(first)
    assert metrics["grad_norm"] > 0


@pytest.mark.parametrize("budget", [4, 1000])
def test_lora_gradient_equals_the_reference(llama, budget):
    examples = flat(tiny.ragged_examples())
    policies = [tiny.load_policy(llama, fast=f, lora=LoraConfig(rank=2)) for f in (True, False)]
    for policy in policies:
        torch.manual_seed(0)
        for parameter in policy.trainable().values():
            parameter.data.normal_(std=0.05)
    make_learner(policies[0], token_budget=budget).accumulate(examples, 3, FixedLogprobs())
    plain_loss(policies[1].model, examples, 3).backward()
    assert all("lora" in name for name in policies[0].trainable())
    assert_close(gradient(policies[0].model), gradient(policies[1].model))


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text", "gpt2"])
def test_bf16_compute_gives_fp32_gradients_near_the_exact_ones(model_of, family, device):
    examples = flat(tiny.ragged_examples())
    policy = tiny.load_policy(model_of(family), "bf16", device=device)
    make_learner(policy).accumulate(examples, 1, FixedLogprobs())
    reference = tiny.plain_model(model_of(family))
    plain_loss(reference, examples, 1).backward()
    assert gradient(policy.model).dtype == torch.float32
    assert_close(gradient(policy.model), gradient(reference), tolerance=0.05)


def test_a_hybrids_bf16_gradient_is_as_near_as_that_of_plain_autocast(model_of):
    examples, folder = flat(tiny.ragged_examples()), model_of("qwen3_5_text")
    policy, exact, mixed = tiny.load_policy(folder, "bf16"), *map(tiny.plain_model, [folder] * 2)
    make_learner(policy).accumulate(examples, 1, FixedLogprobs())
    plain_loss(exact, examples, 1).backward()
    with torch.autocast("cpu", torch.bfloat16):
        loss = plain_loss(mixed, examples, 1)
    loss.backward()
    ours, theirs = ((gradient(model) - gradient(exact)).norm() for model in (policy.model, mixed))
    assert ours < 1.5 * theirs


def test_epochs_and_minibatches_follow_a_plain_ppo_loop(llama):
    groups = tiny.ragged_examples()
    policy = tiny.load_policy(llama)
    learner = make_learner(policy, epochs=2, minibatches=3, lr=3e-3, loss={"kl": 0.1})
    before = weights(policy.model)
    learner.update(Batch(groups, divisor=60))

    reference, examples = tiny.plain_model(llama), flat(groups)
    responses = [e.completion.tokens for e in examples]
    tables = tiny.plain_distributions(reference, [e.prompt for e in examples], responses)
    old = {
        e: tiny.chosen(t, e.completion.tokens).detach().numpy()
        for e, t in zip(examples, tables, strict=True)
    }
    optimizer = torch.optim.AdamW(reference.parameters(), lr=3e-3, weight_decay=0)
    for group in groups * 2:
        optimizer.zero_grad()
        plain_loss(reference, group, 20, FixedLogprobs(old, old), kl=0.1).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
    assert_close(weights(policy.model) - before, weights(reference) - before, tolerance=2e-3)


@pytest.mark.parametrize("terms", [{}, {"kl": 0.1}, {"entropy": 0.1}], ids=str)
def test_skipping_changes_neither_divisor_nor_gradient(llama, terms):
    groups = tiny.ragged_examples()
    groups[0] = [replace(example, advantage=0.0) for example in groups[0]]
    policy = tiny.load_policy(llama)
    learner = make_learner(policy, loss=terms, optimizer={"max_grad_norm": 1e9})
    seen = []
    learner.optimizer.adam.register_step_pre_hook(lambda *_: seen.append(gradient(policy.model)))
    metrics = learner.update(Batch(groups, divisor=17))

    assert metrics["trained_rollouts"] == len(flat(groups if terms else groups[1:]))
    reference = tiny.plain_model(llama)
    plain_loss(reference, flat(groups), 17, entropy=terms.get("entropy", 0)).backward()
    assert_close(seen[0], gradient(reference))


def test_a_batch_without_signal_is_a_no_op_even_with_momentum(llama):
    groups = tiny.ragged_examples()
    policy = tiny.load_policy(llama)
    learner = make_learner(policy, lr=1e-2)
    learner.update(Batch(groups, 1))
    before = weights(policy.model)
    for batch in Batch([], 0), Batch([[replace(e, advantage=0.0) for e in groups[0]]], 9):
        assert learner.update(batch)["trained_tokens"] == 0
    assert torch.equal(weights(policy.model), before)


@pytest.mark.parametrize("log_ratio", [200, -200])
@pytest.mark.parametrize("objective", [Ppo(), Gspo(), Cispo()], ids=repr)
def test_an_extreme_ratio_leaves_gradients_finite(llama, log_ratio, objective):
    examples = flat(tiny.ragged_examples())
    policy = tiny.load_policy(llama)
    learner = make_learner(policy, objective, loss={"kl": 0.1})
    far = {e: logprobs - log_ratio for e, logprobs in learner.score(examples).items()}
    assert np.isfinite(learner.accumulate(examples, 1, FixedLogprobs(far, far)))
    assert gradient(policy.model).isfinite().all()


def test_a_gradient_that_is_not_finite_is_discarded(llama):
    policy = tiny.load_policy(llama)
    before = weights(policy.model)
    example = replace(tiny.ragged_examples()[0][0], advantage=np.inf)
    assert make_learner(policy).update(Batch([[example]], 1))["discarded_updates"] == 1
    assert torch.equal(weights(policy.model), before)


def test_small_updates_to_a_bf16_checkpoint_add_up_as_in_fp32(tmp_path):
    folder = tiny.save_model(tmp_path, dtype=torch.bfloat16, num_hidden_layers=1)
    batch = Batch([tiny.ragged_examples()[0][:2]], 1)
    moves = []
    for precision in "bf16", "fp32":
        policy = tiny.load_policy(folder, precision)
        learner, before = make_learner(policy, lr=1e-6), weights(policy.model)
        for _ in range(100):
            learner.update(batch)
        moves.append(weights(policy.model) - before)
    assert moves[0].abs().median() == pytest.approx(1e-4, rel=0.05)
    assert torch.cosine_similarity(*moves, dim=0) > 0.98


def test_no_trainable_parameter_is_an_error(llama):
    policy = tiny.load_policy(llama)
    policy.model.requires_grad_(False)
    with pytest.raises(InputError, match="no trainable parameter"):
        make_learner(policy)


class Shapes(TorchDispatchMode):
    """The shape of every tensor that any operation makes."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        results = result if isinstance(result, tuple) else [result]
        self.seen += [r.shape for r in results if isinstance(r, torch.Tensor)]
        return result


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_logits_exist_for_one_chunk_at_a_time(tmp_path, family):
    policy = tiny.load_policy(tiny.save_model(tmp_path, family, vocab_size=1009))
    learner = make_learner(policy, loss={"entropy": 0.1})
    learner.logit_rows = 40
    examples = flat(tiny.ragged_examples())
    with Shapes() as shapes:
        learner.accumulate(examples, 1, FixedLogprobs())
    assert sum(len(e.completion.tokens) for e in examples) > 2 * 40
    assert max(shape.numel() // 1009 for shape in shapes.seen if 1009 in shape) <= 40


def test_a_group_runs_its_prompt_once_and_no_padding(llama):
    rng = np.random.default_rng(0)
    prompt = tiny.random_tokens(rng, 50)
    examples = [TrainingSample(prompt, tiny.completion([3 + n] * n), 1.0) for n in (2, 5, 30)]
    policy = tiny.load_policy(llama)
    read = []
    embedding = policy.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    make_learner(policy).accumulate(examples, 1, FixedLogprobs())
    assert read == [50 + 1 + 4 + 29]


def test_layers_are_recomputed_only_when_a_sequence_exceeds_the_budget(llama):
    example = TrainingSample(np.arange(3, 23), tiny.completion(np.arange(3, 14)), 1.0)
    for budget, passes in (30, 1), (29, 2):
        policy, calls = tiny.load_policy(llama), []
        norm = policy.model.model.layers[0].input_layernorm
        norm.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        make_learner(policy, token_budget=budget).accumulate([example], 1, FixedLogprobs())
        assert len(calls) == passes


def test_a_samplers_drift_is_corrected_by_truncated_importance_weights(llama):
    policy, model = tiny.load_policy(llama), tiny.plain_model(llama)
    (example, *_), *_ = tiny.ragged_examples()
    tokens = example.completion.tokens
    logprobs = tiny.chosen(tiny.plain_distributions(model, [example.prompt], [tokens])[0], tokens)
    ratios = torch.linspace(0.2, 4, len(tokens))
    example.completion.logprobs[:] = (logprobs - ratios.log()).detach().numpy()
    make_learner(policy, loss={"sampler_cap": 2}).accumulate([example], 1, FixedLogprobs())
    (-example.advantage * ratios.clamp(max=2) * logprobs).sum().backward()
    torch.testing.assert_close(gradient(policy.model), gradient(model), atol=1e-4, rtol=1e-3)


def with_masks(examples):
    """Each response's second and third tokens are marked as a tool's."""
    masks = [~np.isin(np.arange(len(e.completion.tokens)), [1, 2]) for e in examples]
    masked = [
        replace(e, completion=replace(e.completion, loss_mask=mask))
        for e, mask in zip(examples, masks, strict=True)
    ]
    return masked, masks


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_masked_tokens_are_read_and_not_trained(model_of, family):
    examples = flat(tiny.ragged_examples())
    masked, masks = with_masks(examples)
    policy = tiny.load_policy(model_of(family))
    make_learner(policy, loss={"entropy": 0.1}).accumulate(masked, 9, FixedLogprobs())

    reference = tiny.plain_model(model_of(family))
    weighted = [replace(e, weight=mask * 1.0) for e, mask in zip(examples, masks, strict=True)]
    plain_loss(reference, weighted, 9, entropy=0.1).backward()
    assert_close(gradient(policy.model), gradient(reference))


@pytest.mark.parametrize("budget", [40, 1000])
def test_a_losss_metrics_are_means_over_the_trained_tokens(llama, budget):
    class Plain(Part):
        def loss(self, tokens, config):
            return -tokens.advantages * tokens.logprobs, {"logprob": tokens.logprobs}

    masked, masks = with_masks(flat(tiny.ragged_examples()))
    responses = [e.completion.tokens for e in masked]
    tables = tiny.plain_distributions(
        tiny.plain_model(llama), [e.prompt for e in masked], responses
    )
    logprobs = torch.cat(list(map(tiny.chosen, tables, responses)))[np.concatenate(masks)]

    learner = make_learner(tiny.load_policy(llama), Plain(), token_budget=budget)
    metrics = learner.update(Batch([masked], 9))
    assert metrics["loss/logprob"] == pytest.approx(logprobs.mean().item(), rel=1e-4)
    assert metrics["trained_tokens"] == len(logprobs)


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
@pytest.mark.parametrize("truncation", [{"top_p": 0.7}, {"top_k": 9}, {"top_p": 0.8, "top_k": 20}])
def test_top_p_and_top_k_give_the_gradient_of_what_was_sampled(model_of, family, truncation):
    """These responses are random, so many of their tokens lie outside and must join the nucleus."""
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    examples, policy = flat(tiny.ragged_examples()), tiny.load_policy(model_of(family))
    learner = make_learner(policy, temperature=0.7, loss={"entropy": 0.3}, **truncation)
    learner.accumulate(examples, 1, FixedLogprobs())

    reference = tiny.plain_model(model_of(family))
    for e in examples:
        tokens = torch.as_tensor(e.completion.tokens).long()
        (table,) = tiny.plain_distributions(reference, [e.prompt], [tokens], 0.7)
        kept = TopKLogitsWarper(truncation.get("top_k", 999))(None, table)
        kept = TopPLogitsWarper(truncation.get("top_p", 1.0))(None, kept).isfinite()
        entropy = torch.distributions.Categorical(logits=table.where(kept, -1e4)).entropy()
        joined = table.where(kept.scatter(1, tokens[:, None], True), -1e4).log_softmax(-1)
        (-e.advantage * tiny.chosen(joined, tokens) - 0.3 * entropy).sum().backward()
    assert_close(gradient(policy.model), gradient(reference))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_what_is_kept_for_the_backward_pass_follows_the_distinct_tokens(model_of, family):
    def kept_bytes(rollouts):
        """A long shared prompt, and 64 response tokens in all."""
        prompt, length = tiny.random_tokens(np.random.default_rng(0), 400), 64 // rollouts + 1
        inputs = [np.append(prompt, [3 + n] * length)[:-1] for n in range(rollouts)]
        ((*_, run),) = forward_passes(inputs, 1000, fast=True)
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            run(policy)
        return sum(storages.values())

    policy = tiny.load_policy(model_of(family))
    assert kept_bytes(32) < 1.1 * kept_bytes(2)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_matrices_are_cast_once_for_all_micro_batches(model_of, family):
    policy = tiny.load_policy(model_of(family), "bf16")
    learner, used = make_learner(policy, token_budget=40), []
    layer = policy.model.model.layers[0].self_attn.q_proj
    layer.register_forward_pre_hook(lambda module, _: used.append(module.weight))
    learner.accumulate(flat(tiny.ragged_examples()), 1, FixedLogprobs())
    assert len(used) > 2 and all(weight is used[0] for weight in used)
    assert (used[0].dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    before = used[0]
    learner.update(Batch(tiny.ragged_examples(), 1))
    assert used[-1] is not before and used[-1].equal(layer.weight.bfloat16())
