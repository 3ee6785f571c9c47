"""Tiny random models, and plain PyTorch to check Outrider against."""

from copy import deepcopy

import numpy as np
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from outrider.algorithms.method import Method
from outrider.algorithms.settings import train_config
from outrider.inference.cuda_checks import with_working_kernels
from outrider.models.hardware import choose_hardware
from outrider.models.policy import Policy
from outrider.models.source import inspect_model
from outrider.types import Completion, Group, Problem, Rollout, TrainingSample, Verdict

VOCABULARY = [
    "<eos>",
    "<bos>",
    "<turn>",
    "<unk>",
    *"0123456789abcdefghijklmnopqrstuvwxyz +=?.\n",
    "12",
]
EOS, BOS, TURN = 0, 1, 2
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }} {{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}a {% endif %}"
)

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "attention_dropout": 0.5,  # which must have no effect
}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
TOKENS = {"vocab_size": len(VOCABULARY), "initializer_range": 0.15}
TOKENS |= {"eos_token_id": EOS, "bos_token_id": BOS, "pad_token_id": EOS}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA4 = SHAPE | {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 5,
    "layer_types": 2 * WINDOWS["layer_types"],
    "head_dim": 8,
    "global_head_dim": 12,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": len(VOCABULARY),
    "final_logit_softcapping": 3.0,
}
SCALED_QUERIES = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 64.0,
    "original_max_position_embeddings": 8,
    "llama_4_scaling_beta": 0.5,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 6,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
FAST = {
    "llama": SHAPE | {"tie_word_embeddings": True},
    "mistral": SHAPE | {"sliding_window": 5},
    "qwen2": SHAPE | WINDOWS | {"use_sliding_window": True},
    "qwen3": SHAPE | {"head_dim": 12},
    "gemma": SHAPE | {"head_dim": 8},
    "gemma2": SHAPE
    | WINDOWS
    | {"head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": SHAPE | WINDOWS | {"head_dim": 8},
    "gemma3": {
        "text_config": SHAPE | WINDOWS | TOKENS | {"head_dim": 8},
        "vision_config": VISION | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "text_config": GEMMA4 | TOKENS,
        "vision_config": VISION
        | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "position_embedding_size": 8},
    },
    "mistral3": {
        "text_config": SHAPE | TOKENS | {"model_type": "ministral3", "head_dim": 8},
        "vision_config": VISION | {"model_type": "pixtral", "image_size": 8, "patch_size": 4},
        "image_token_index": 1000,
    },
    "qwen3_5": {
        "text_config": SHAPE | HYBRID | TOKENS,
        "vision_config": {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
        | {"patch_size": 2, "out_hidden_size": 32, "num_position_embeddings": 4},
    },
    "gemma4_text": GEMMA4,
    "smollm3": SHAPE | {"no_rope_layers": [1, 0]},
    "phi": SHAPE,
    "phi3": SHAPE | {"sliding_window": 5},
    "olmo2": SHAPE,
    "olmo3": SHAPE | WINDOWS,
    "granite": SHAPE | {"logits_scaling": 2.0, "attention_multiplier": 0.2},
    "ministral3": SHAPE | {"head_dim": 8, "rope_parameters": SCALED_QUERIES},
    "cohere2": SHAPE | WINDOWS | {"logit_scale": 0.5},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512, "resid_pdrop": 0.5},
    "qwen3_moe": SHAPE | EXPERTS | {"num_experts": 4},
    "mixtral": SHAPE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": SHAPE | EXPERTS | LATENT_ATTENTION,
    "qwen3_5_text": SHAPE | HYBRID,
    "qwen3_next": SHAPE
    | HYBRID
    | EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "lfm2": SHAPE | {"layer_types": ["conv", "full_attention"]},
}
PLAIN = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "hidden_dropout": 0.5},
    "gpt_oss": SHAPE | WINDOWS | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}
HELD_OUT = [{"question": f"{i} + 1", "answer": i + 1, "data_source": "ab"[i % 2]} for i in range(6)]
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def make_tokenizer(chat=True):
    vocabulary = {token: number for number, token in enumerate(VOCABULARY)}
    core = Tokenizer(models.BPE(vocabulary, [("1", "2")], unk_token="<unk>"))
    # As a special token, <turn> would end responses.
    core.add_tokens([AddedToken("<turn>", special=False, normalized=False)])
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<eos>",
        chat_template=CHAT_TEMPLATE if chat else None,
    )


def auto_class(config):
    return AutoModelForImageTextToText if "text_config" in vars(config) else AutoModelForCausalLM


def save_model(folder, family="llama", chat=True, dtype=torch.float32, **changes):
    config = AutoConfig.for_model(family, **deepcopy(TOKENS | (FAST | PLAIN)[family] | changes))
    torch.manual_seed(0)
    auto_class(config).from_config(config).to(dtype).save_pretrained(folder)
    make_tokenizer(chat).save_pretrained(folder)
    return str(folder)


def load_policy(folder, precision="fp32", fast=True, device="cpu", **options):
    source = inspect_model(folder)
    policy = Policy.load(source, choose_hardware(device, precision), fast, train=True, **options)
    if policy.fast:
        policy.hardware = with_working_kernels(policy.hardware, policy.fast_path.attention)
    return policy


def plain_model(folder):
    loader = auto_class(AutoConfig.from_pretrained(folder))
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def plain_distributions(model, prompts, responses, temperature=1.0):
    """Each response's log-distributions, from one padded forward pass over everything."""
    rows = [torch.tensor([*p, *r]) for p, r in zip(prompts, responses, strict=True)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).long()
    mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(r) for r in rows], batch_first=True)
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
    table = (logits / temperature).log_softmax(-1)
    return [table[i, len(prompts[i]) - 1 : len(row) - 1] for i, row in enumerate(rows)]


def chosen(distributions, tokens):
    return distributions[torch.arange(len(tokens)), torch.as_tensor(tokens).long()]


def random_tokens(rng, length):
    return rng.integers(3, len(VOCABULARY), length).astype(np.int32)


def completion(tokens):
    zeros = np.zeros(len(tokens))
    return Completion(np.asarray(tokens), zeros, zeros, finished=True)


def ragged_examples(seed=0):
    """Groups with a common opening, a one-token prompt, twins, and a rollout inside another."""
    rng = np.random.default_rng(seed)
    opening = random_tokens(rng, 6)
    prompts = [np.append(opening, random_tokens(rng, n)) for n in (3, 11)] + [np.array([BOS])]
    groups = []
    for prompt, size in zip(prompts, (5, 2, 3), strict=True):
        responses = [random_tokens(rng, rng.integers(4, 14)) for _ in range(size)]
        first = responses[0]
        responses += [first, first[:2], np.append(first[:3], EOS), np.array([EOS])]
        groups.append([TrainingSample(prompt, completion(r), rng.normal()) for r in responses])
    return groups


def group_of(rewards, lengths=None, errors=None):
    """Rewards of 1 or more are correct."""
    rollouts = [
        Rollout(
            **vars(completion(np.arange(lengths[i] if lengths else 3) + 3)),
            text="",
            reward=float(reward),
            verdict=Verdict("correct" if reward >= 1 else "wrong", errors and errors[i]),
        )
        for i, reward in enumerate(rewards)
    ]
    return Group(Problem("p", "1", np.array([BOS])), rollouts)


def make_method(method="grpo", **settings):
    required = {"model": "-", "data": "-", "out": "-"}
    return Method(train_config(None, required | {"method": method} | settings))


def digits(completions):
    """A reward that a random model earns about half the time, and can learn."""
    return [float(sum(map(str.isdigit, text)) >= 2) for text in completions]


def save_reward_model(folder, labels=1):
    from transformers import AutoModelForSequenceClassification

    settings = {"vocab_size": len(VOCABULARY), "initializer_range": 0.15, "num_labels": labels}
    torch.manual_seed(1)
    config = AutoConfig.for_model("llama", **settings | SHAPE)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)
