"""LoRA on a base in 4 bits, against bitsandbytes' own quantisation of each matrix."""

import peft
import policies
import pytest
import tiny
import torch
from policies import logits
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

import outrider
from outrider import InputError
from outrider.config.training import LoraConfig
from outrider.inference.weights import SamplerModel
from outrider.models.hardware import choose_hardware
from outrider.models.policy import Policy
from outrider.models.source import inspect_model

bnb = pytest.importorskip("bitsandbytes")
QLORA = {"load_in_4bit": True, "lora": {"rank": 2}}


def rounded_to_nf4(folder):
    """Return the plain model, with each matrix of its decoder quantised and dequantised."""
    model = tiny.plain_model(folder)
    for layer in model.get_decoder().modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
            packed = bnb.functional.quantize_4bit(weight.contiguous(), quant_type="nf4")
            weight.copy_(bnb.functional.dequantize_4bit(*packed))
    return model


def load(folder, precision="fp32", fast=True):
    source, hardware = inspect_model(folder).in_four_bits(True), choose_hardware("cpu", precision)
    policy = Policy.load(source, hardware, fast, train=True, lora=LoraConfig(rank=2, alpha=4))
    policies.randomise_adapters(policy.model)
    return policy


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gemma3", "qwen3_5", "qwen3_moe", "bloom"])
def test_the_sampler_and_the_merged_model_are_the_adapter_on_the_rounded_base(
    model_of, tmp_path, family
):
    policy = load(model_of(family))
    assert policy.fast == (family in tiny.FAST), policy.obstacle
    policy.save_trained(tmp_path / "adapter")
    policy.save_unsharded(tmp_path / "model")
    base = rounded_to_nf4(model_of(family))
    assert not logits(base).allclose(logits(tiny.plain_model(model_of(family))), atol=0.01)
    expected = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    samples = policies.sampled(policy)
    for model in expected, tiny.plain_model(tmp_path / "model"):
        assert policies.largest_gap(model, samples) < 1e-4


def test_the_gradient_is_that_on_the_rounded_base(llama, tmp_path):
    policy = load(llama, fast=False)
    policy.save_trained(tmp_path)
    expected = peft.PeftModel.from_pretrained(rounded_to_nf4(llama), tmp_path, is_trainable=True)
    logits(
        policy.model
    )  # after which bitsandbytes would keep the weights in a layout for inference
    for model in policy.model, expected:
        model(input_ids=torch.arange(4, 20)[None]).logits.square().mean().backward()
    ours, theirs = (
        [p.grad for p in m.parameters() if p.requires_grad] for m in (policy.model, expected)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


def test_the_sampler_holds_no_copy_of_a_quantised_matrix(llama):
    policy = load(llama, "bf16")
    layers = SamplerModel(policy).model.model.layers
    own = {weight.data_ptr() for weight in policy.parameters.values()}
    held = [x for m in layers.modules() for x in (*vars(m).values(), *m.parameters(False))]
    matrices = [x for x in held if isinstance(x, torch.Tensor) and x.ndim == 2]
    assert len(matrices) == 14 and all(x.data_ptr() in own for x in matrices)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_resumes_and_exports(train, tmp_path, precision):
    settings = QLORA | {"precision": precision, "loss": {"kl": 0.1}}
    whole = train("whole", **settings)
    train(steps=1, **settings)
    run = train(resume=True, **settings)
    assert max(s["logprob_gap"] for s in run.metrics) < {"fp32": 1e-4, "bf16": 0.05}[precision]
    assert "dequantised" in (run.model / "4-bit-base.txt").read_text()
    for folder in run.model, outrider.export(run.path, out=tmp_path / "exported"):
        torch.testing.assert_close(
            logits(tiny.plain_model(folder)), logits(tiny.plain_model(whole.model))
        )
    with pytest.raises(InputError, match="--load-in-4bit"):
        train(resume=True, steps=3, **settings | {"load_in_4bit": False})


def test_its_evaluations_are_on_the_4_bit_base_unless_that_is_declined(train, evaluate, llama):
    def texts(result):
        return (result.folder / result.samples_file).read_text().partition('"rollouts"')[2][:900]

    run = train(**QLORA)
    first, last = evaluate(model=run.path)
    (rounded,), (exact,) = (evaluate(str(x), model=llama, load_in_4bit=x) for x in (True, False))
    assert texts(first) == texts(rounded) != texts(exact)
    (declined,) = evaluate("declined", model=run.path / "adapter", load_in_4bit=False)
    (adapter,), (merged,) = (evaluate(x, model=run.path / x) for x in ("adapter", "model"))
    assert last.step == 2 and texts(adapter) == texts(merged) != texts(declined)


def test_a_checkpoint_in_4_bits_trains_as_one_that_is_quantised_on_loading(train, llama, tmp_path):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(llama, quantization_config=settings)
    for each in model, tiny.make_tokenizer():
        each.save_pretrained(tmp_path / "stored")
    train(model=tmp_path / "stored", lora={"rank": 2}, dry_run=True)
    runs = train(model=tmp_path / "stored", lora={"rank": 2}), train("other", **QLORA)
    torch.testing.assert_close(*(logits(tiny.plain_model(run.model)) for run in runs))
    with pytest.raises(InputError, match="stored in 4 bits"):
        train("third", model=tmp_path / "stored", load_in_4bit=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora": {"rank": 0}}, "cannot be trained"),
        ({"offload": True}, "cannot be sharded"),
        ({"sampler": "vllm"}, "needs the built-in sampler"),
    ],
)
def test_what_cannot_work_is_refused(train, changes, message):
    with pytest.raises(InputError, match=message):
        train(**QLORA | changes)
