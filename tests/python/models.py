"""Tiny random models, and comparing what gpumemd gives with what their libraries do."""

import contextlib

import torch
import transformers
from transformers.models.auto import modeling_auto

from gpumemd.torch._guard import SharedTensor, run_of
from gpumemd.torch._storage import same_bytes

TOKENS = torch.arange(3, 19).reshape(1, -1)

_SMALL = {
    "d_ff d_inner decoder_ffn_dim dim_feedforward encoder_ffn_dim ffn_dim ffn_hidden_size"
    " hidden_dim intermediate_size intermediate_size_mlp mlp_dim n_inner": 96,
    "d_embed d_model dim emb_dim embed_dim embedding_size hidden_size n_embd out_hidden_size"
    " output_hidden_size pooler_hidden_size projection_dim word_embed_proj_dim"
    " attention_hidden_size hidden_size_per_layer_input": 64,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 32,
    "d_kv head_dim kv_lora_rank q_lora_rank v_head_dim kv_channels": 16,
    "qk_nope_head_dim qk_rope_head_dim rotary_dim": 8,
    "decoder_attention_heads encoder_attention_heads n_head n_heads num_attention_heads num_heads"
    " num_key_value_heads n_routed_experts num_experts num_local_experts moe_num_experts": 4,
    "decoder_layers depth encoder_layers n_layer n_layers num_decoder_layers num_hidden_layers"
    " num_layers num_experts_per_tok": 2,
    "first_k_dense_replace n_group topk_group": 1,
    "vocab_size vocab_size_per_layer_input decoder_vocab_size": 256,
}
_SIZES = {key: size for keys, size in _SMALL.items() for key in keys.split()}
_SPECIAL = {
    "deepseek_v3": {"head_dim": 8},
    "mobilevitv2": {"image_size": 32},
    "vits": {"upsample_initial_channel": 32, "flow_size": 16, "speaking_rate": 16.0},
    "swin": {"embed_dim": 24, "hidden_size": 192, "num_layers": 4},
}
_MOST_ELEMENTS = 40_000_000
_HEADS = [
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
]
ARCHITECTURES = sorted({name for head in _HEADS for name in head})


def _shrink(settings):
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith("config"):
            value = _shrink(value)
        elif key in _SIZES and type(value) is int:
            value = min(value, _SIZES[key])
        elif key.endswith("layer_types") and value:
            value = [value[0], value[-1]]
        elif key.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            value = value if value < 256 else 200 + value % 50
        elif key == "image_size" and type(value) is int:
            value = min(value, 224)
        elif key in ("hidden_sizes", "conv_dim") and value:
            value = [32] * len(value)
        if key not in ("qk_head_dim", "stage_names", "out_features", "out_indices"):
            small[key] = value
    return small


def tiny(architecture="llama", **settings):
    """Raises if the architecture cannot be built small from its default config."""
    kind = transformers.CONFIG_MAPPING[architecture]
    config = kind(**_shrink(kind().to_dict()) | _SPECIAL.get(architecture, {}) | settings)
    names = next(head[architecture] for head in _HEADS if architecture in head)
    cls = getattr(transformers, names if isinstance(names, str) else names[0])
    with torch.device("meta"):
        if cls(config).num_parameters() > _MOST_ELEMENTS:
            raise ValueError("it stays large")
    model = cls(config).eval()
    with torch.no_grad():  # Or many would be all zeros or ones, and so alike.
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


def saved(folder, architecture="llama", dtype=torch.float32, **settings):
    tiny(architecture, **settings).to(dtype).save_pretrained(folder)
    return folder


def is_shared(tensor):
    return run_of(tensor) is not None


def run(model):
    """The first tensor of its output, for a fixed input of the kind that it takes."""
    config = model.config
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", 64)
    shapes = {
        "pixel_values": (1, 3, *(size if isinstance(size, list | tuple) else (size, size))),
        "input_values": (1, 2000),
        "input_features": (1, getattr(config, "num_mel_bins", 80), 3000),
    }
    names = [model.main_input_name] if isinstance(model.main_input_name, str) else []
    if hasattr(model, "logit_scale"):
        names = ["input_ids", "pixel_values"]
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)  # Some models draw numbers too.
        inputs = {
            n: torch.randn(shapes[n]).to(model.dtype) if n in shapes else TOKENS for n in names
        }
        if getattr(config, "is_encoder_decoder", False):
            inputs["decoder_input_ids"] = TOKENS
        return model(**{name: value.to(model.device) for name, value in inputs.items()})[0]


def assert_same_tensors(ours, theirs):
    """In parameters, buffers, their classes, dtypes and ties, and in mode."""
    assert (type(ours), ours.training) == (type(theirs), theirs.training)
    for members in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        found, expected = dict(members(ours)), dict(members(theirs))
        assert list(found) == list(expected)  # Each tied tensor is listed once.
        for name, tensor in found.items():
            wanted = expected[name]
            assert same_bytes(tensor, wanted), name
            assert (tensor.device, tensor.stride()) == (wanted.device, wanted.stride()), name
            assert tensor.requires_grad == wanted.requires_grad, name
            assert isinstance(tensor, type(wanted)), name
            assert type(tensor) is SharedTensor or type(tensor).__name__ == type(wanted).__name__


def assert_same(ours, theirs, must_run=True):
    """Of transformers models."""
    assert_same_tensors(ours, theirs)
    unnamed = {"_name_or_path": "", "_commit_hash": ""}
    assert ours.config.to_dict() | unnamed == theirs.config.to_dict() | unnamed
    assert getattr(ours, "generation_config", None) == getattr(theirs, "generation_config", None)
    expected = None
    with contextlib.suppress(*([] if must_run else [Exception])):
        expected = run(theirs)
    if isinstance(expected, torch.Tensor):
        assert same_bytes(run(ours), expected)
