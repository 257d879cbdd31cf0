"""Random models that are just large enough for the engines' kernels."""

import torch
import transformers

ON_GPU = torch.cuda.is_available()
PROMPT = list(range(10, 50))
NEW_TOKENS = 8
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "head_dim": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "vocab_size": 512,
    "initializer_range": 0.1,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def make(kind="qwen3", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:  # Or no test would notice that the smallest tensors are stale.
            parameter.data.uniform_(0.5, 1.5)
    return model


def save(folder, kind="qwen3", seed=0, **settings):
    make(kind, seed, **settings).save_pretrained(folder, max_shard_size="3MB")
    return str(folder)


def greedy_tokens(model):
    """What transformers gives for PROMPT, from a model or its folder."""
    if isinstance(model, str):
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    tokens = list(PROMPT)
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
    return tokens[len(PROMPT) :]


def weights_in(client):
    """The bundles of processed weights, by name."""
    names = ("-caches:", ":model-info:")
    return {b.name: b for b in client.list("pretrained/") if not any(n in b.name for n in names)}
