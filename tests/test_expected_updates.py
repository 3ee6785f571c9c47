"""The whole pipeline on a policy with one logit per difficulty, against exact enumeration."""

import numpy as np
import pytest
import tiny
import torch
from expected_updates import METHODS, N, outcomes

from outrider.training.optimizer import Optimizer

SUCCESS_RATES = {"a": 0.04, "b": 0.15, "c": 0.4, "d": 0.75}
PROBLEMS_EACH = 450
RIGHT, WRONG = tiny.VOCABULARY.index("1"), tiny.VOCABULARY.index("0")


@pytest.fixture(scope="module")
def coins(tmp_path_factory):
    """Its layers do nothing, and a prompt's letter selects one column of the output layer."""
    folder = tiny.save_model(
        tmp_path_factory.mktemp("coins"), chat=False, tie_word_embeddings=False
    )
    model = tiny.plain_model(folder).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.model.norm.weight.fill_(model.config.hidden_size**-0.5)
    model.lm_head.weight.fill_(-50)[WRONG] = 0
    for column, (letter, p) in enumerate(SUCCESS_RATES.items()):
        model.model.embed_tokens.weight[tiny.VOCABULARY.index(letter), column] = 100
        model.lm_head.weight[RIGHT, column] = torch.tensor(p).logit()
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", METHODS)
def test_the_mean_update_is_the_enumerated_one(train, coins, name, monkeypatch):
    updates = []

    def record(optimizer, lr):
        updates.append(-optimizer.policy.model.lm_head.weight.grad[RIGHT].numpy())
        return 1.0

    monkeypatch.setattr(Optimizer, "step", record)
    method, _, schedule = name.partition("-")
    train(
        model=coins,
        data=[{"question": letter} for letter in SUCCESS_RATES],
        reward=lambda completions: [text == "1" for text in completions],
        method=method,
        **{"dars": {"schedule": schedule}} if schedule else {},
        steps=1,
        prompts_per_step=PROBLEMS_EACH * len(SUCCESS_RATES),
        group_size=N,
        max_new_tokens=1,
    )

    tables = [np.array(list(outcomes(name, p))).T for p in SUCCESS_RATES.values()]
    divisor = sum(chances @ shares for chances, _, shares in tables)
    for column, (chances, update, _) in enumerate(tables):
        expected = chances @ update / divisor
        # The standard error of a ratio of sums, to first order.
        terms = ((q, (i == column) * x - expected * y) for i, (q, x, y) in enumerate(tables))
        variance = sum(q @ term**2 - (q @ term) ** 2 for q, term in terms)
        error = np.sqrt(variance / PROBLEMS_EACH) / divisor
        assert abs(updates[0][column] - expected) < 3.5 * error
        assert error < 0.1 * expected or (name, column) == ("bbg", 3)  # nearly always gated
