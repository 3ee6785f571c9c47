"""The weights that vLLM is sent, and a real vLLM where one is installed."""

import re
import subprocess
import sys
from collections import deque
from contextlib import closing
from importlib.util import find_spec
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import agents
import policies
import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CodeGenConfig, GenerationConfig

from outrider import InputError
from outrider.config.engine import VllmConfig
from outrider.config.sampling import SamplingParams
from outrider.config.training import LoraConfig
from outrider.inference import vllm
from outrider.inference.base import Job, SamplerSettings
from outrider.storage import read_rows

needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
EAGER = VllmConfig(options={"enforce_eager": True})
WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.08}
WIDE_HYBRID = WIDE | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
SIZES = {
    "qwen3_moe": WIDE | {"moe_intermediate_size": 64},
    "mixtral": WIDE,
    "gemma2": WIDE,
    "smollm3": WIDE,
    "gemma3": WIDE,
    "mistral3": WIDE,
    "qwen3_5": WIDE_HYBRID,
    "qwen3_5_text": WIDE_HYBRID,
    "phi3": WIDE,
    "granite": WIDE,
    "olmo3": WIDE,
}
"""vLLM's kernels need larger heads than the tiny models have."""


def wide_policy(folder, family, **options):
    sizes = SIZES[family]
    if text := tiny.FAST[family].get("text_config"):
        sizes = {"text_config": text | sizes}
    return tiny.load_policy(tiny.save_model(folder, family, **sizes), **options)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "mixtral", "qwen3_5", "gemma3"])
def test_weights_are_sent_as_the_checkpoint_has_them(model_of, family):
    stored = load_file(f"{model_of(family)}/model.safetensors")
    text = {n: w for n, w in stored.items() if not re.search("visual|vision_tower|projector", n)}
    policy = tiny.load_policy(model_of(family), fast=False, lora=LoraConfig(rank=2))
    torch.testing.assert_close(dict(vllm.checkpoint_weights(policy)), text, rtol=0, atol=0)


@needs_vllm
@pytest.mark.parametrize("family", SIZES)
def test_each_family_agrees_with_its_own_forward_pass_after_an_update(tmp_path, family):
    precision = "bf16" if "qwen3_5" in family else "fp32"
    policy = wide_policy(tmp_path, family, precision=precision, fast=False)
    policy.model.set_attn_implementation("eager")
    with closing(vllm.VllmSampler(policy, EAGER, 64, 16)) as sampler:
        gaps = [policies.largest_gap(policy.model, policies.sampled(policy, sampler))]
        for weight in policy.trainable().values():
            weight.data += 0.03 * torch.randn_like(weight)
        gaps.append(policies.largest_gap(policy.model, policies.sampled(policy, sampler)))
    assert max(gaps) < {"fp32": 1e-3, "bf16": 0.1}[precision]


def test_each_turn_is_a_request_with_its_own_limit():
    """With a stand-in for vLLM, which finishes one request in each step."""
    requests = deque()

    def step():
        name, _, params = requests.popleft()
        tokens = [7] * params.max_tokens
        logprobs = [{7: SimpleNamespace(logprob=-1.0)}] * len(tokens)
        output = SimpleNamespace(token_ids=tokens, logprobs=logprobs)
        return [SimpleNamespace(request_id=name, outputs=[output])]

    sampler = object.__new__(vllm.VllmSampler)
    sampler.request_ids, sampler.llm, sampler.vllm = count(), Mock(), Mock()
    sampler.vllm.SamplingParams = SimpleNamespace
    sampler.settings = SamplerSettings(SamplingParams(max_new_tokens=9), frozenset(), 99, 9)
    sampler.llm.llm_engine = SimpleNamespace(
        renderer=SimpleNamespace(render_cmpl=list), step=step,
        add_request=lambda *request: requests.append(request),
    )  # fmt: skip
    prompt = policies.PROMPTS[0]
    queue, lengths = deque([Job(prompt, prompt[:2])]), []
    for finished in sampler.steps(queue):
        if not lengths:
            queue.append(Job(prompt, prompt[:1], max_tokens=3, keep=True))
        lengths.append([len(each.tokens) for _, group in finished for each in group])
    assert lengths == [[], [9, 9], [3]]


@needs_vllm
def test_episodes_agree_with_the_learner(train, tmp_path):
    sizes = {"hidden_size": 256, "initializer_range": 0.05, "eos_token_id": agents.ENDS}
    run = train(
        model=tiny.save_model(tmp_path / "model", **sizes), sampler="vllm", vllm=EAGER.model_dump(),
        data=agents.ECHO_ROWS, environment_factory=agents.Echo, prompts_per_step=8,
        max_new_tokens=40, max_observation_tokens=100,
    )  # fmt: skip
    assert all(step["turns"] > 2 and step["logprob_gap"] < 1e-3 for step in run.metrics)


@needs_vllm
def test_weights_that_do_not_arrive_are_noticed(tmp_path, monkeypatch):
    policy, weights = wide_policy(tmp_path, "granite"), vllm.checkpoint_weights
    monkeypatch.setattr(
        vllm, "checkpoint_weights", lambda p: (x for x in weights(p) if "mlp" not in x[0])
    )
    with closing(vllm.VllmSampler(policy, EAGER, 64, 16)) as sampler:  # noqa: SIM117
        with pytest.raises(InputError, match="nats from those of transformers"):
            policies.sampled(policy, sampler)


@needs_vllm
def test_a_family_that_vllm_lacks_is_refused(tmp_path):
    AutoModelForCausalLM.from_config(
        CodeGenConfig(n_embd=128, n_layer=1, n_head=4, rotary_dim=8, **tiny.TOKENS)
    ).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"a codegen model \(.{20,200}\).*leave out --sampler"):
        vllm.VllmSampler(tiny.load_policy(str(tmp_path)), EAGER, 64, 16)


@needs_vllm
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(1, ""), (1, "--lora.rank 4"), (2, ""), (2, "--vllm.tensor-parallel 2 --method dars")],
)
def test_its_logprobs_follow_the_weights(tmp_path, ranks, flags):
    model = tiny.save_model(tmp_path / "model", hidden_size=256, initializer_range=0.05)
    GenerationConfig(do_sample=True, top_k=2, repetition_penalty=3.0).save_pretrained(model)
    (data := tmp_path / "data.jsonl").write_text('{"question": "1 + 1"}\n{"question": "2 + 3"}\n')
    launcher = f"-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node {ranks}"
    command = (
        f"{launcher if ranks > 1 else ''} -m outrider train --model {model} --data {data} "
        f"--eval-data {data} --eval-stop 7 --reward {tiny.__file__}:digits --out {tmp_path}/run "
        f"--sampler vllm --precision fp32 --temperature 0.7 --max-new-tokens 8 --steps 4 --lr 3e-4 "
        f'--prompts-per-step 4 --vllm.options {{"enforce_eager":true}} {flags}'
    )
    subprocess.run([sys.executable, *command.split()], check=True, timeout=900)
    steps = read_rows(tmp_path / "run" / "metrics.jsonl")
    assert max(step["logprob_gap"] or 0 for step in steps) < 1e-3
    before, after = read_rows(tmp_path / "run" / "evals.jsonl")
    assert after["avg"] > before["avg"] + 0.1
