"""Lets the official vLLM wheel, which has no CPU kernels, decode greedily on a CPU.

With this folder on PYTHONPATH it is a plugin, which puts plain PyTorch in those kernels' place.
"""

import itertools
from unittest import mock

import torch
from torch.nn import functional

from gpumemd_plugins.imports import when_imported

KERNELS = {}


def kernel(function):
    KERNELS[function.__name__] = function
    return function


def requests(rows, starts):
    """Each request's row in the runner's state, and its slice of the batch's tokens."""
    bounds = itertools.pairwise(starts.tolist())
    return zip(rows.tolist(), itertools.starmap(slice, bounds), strict=False)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            block, place = divmod(slot, key_cache.size(2))
            key_cache[block, :, place] = keys[token]
            value_cache[block, :, place] = values[token]


@kernel
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, seq_lens, **options):
    def history(cache, row):
        positions = torch.arange(seq_lens[row])
        blocks = options["block_table"][row, positions // cache.size(2)]
        return cache[blocks.long(), :, positions % cache.size(2)].transpose(0, 1)

    for row, tokens in requests(torch.arange(len(seq_lens)), options["query_start_loc"]):
        positions = torch.arange(seq_lens[row])
        output[tokens] = functional.scaled_dot_product_attention(
            query[tokens].transpose(0, 1),
            history(key_cache, row),
            history(value_cache, row),
            attn_mask=positions <= positions[tokens.start - tokens.stop :, None],
            scale=options["scale"],
            enable_gqa=True,
        ).transpose(0, 1)


@kernel
def gather_block_table_cpu(tables, gathered, rows, *_):
    gathered[: len(rows)] = tables[rows.long()]


@kernel
def compute_slot_mapping_cpu(tables, slots, rows, starts, positions, block_size, _, padding):
    slots[:] = padding
    for row, tokens in requests(rows, starts):
        places = positions[tokens]
        slots[tokens] = tables[row, places // block_size] * block_size + places % block_size


@kernel
def prepare_prefill_inputs_cpu(inputs, _, rows, starts, known_tokens, __, computed):
    for row, tokens in requests(rows, starts):
        inputs[tokens] = known_tokens[row, computed[row] :][: tokens.stop - tokens.start]


@kernel
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths[:] = 0
    for number, (row, tokens) in enumerate(requests(rows, starts)):
        lengths[number] = computed[row] + tokens.stop - tokens.start
        positions[tokens] = torch.arange(computed[row], lengths[number])


@kernel
def combine_sampled_and_draft_tokens_cpu(inputs, rows, sampled, starts, lengths, prompts, *_):
    ends = starts[1 : len(rows) + 1].long() - 1
    is_decoding = lengths[: len(rows)] > prompts[rows.long()]
    inputs[ends[is_decoding]] = sampled[rows.long()[is_decoding]].flatten().to(inputs.dtype)
    return ends


@kernel
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(dim=-1)


@kernel
def post_update_cpu(rows, computed, last, _, sampled, counts, __, starts, known_tokens, lengths):
    for number, row in enumerate(rows.tolist()):
        if row >= 0 and starts is not None:
            computed[row] += starts[number + 1] - starts[number]
        if row >= 0 and counts[number]:
            last[row] = known_tokens[row, lengths[row]] = sampled[number, 0].item()
            lengths[row] += 1


def replace_experts(module):
    def run(output, inputs, gate_and_up, down, _, __, weights, experts, *___):
        gate, up = torch.einsum("tkoi,ti->tko", gate_and_up[experts.long()], inputs).chunk(2, -1)
        each = torch.einsum("tkoi,tki->tko", down[experts.long()], functional.silu(gate) * up)
        output[:] = (each * weights[..., None]).sum(1)

    module.cpu_fused_moe = run
    module.cpu_prepack_moe_weight = lambda weight, _: weight


def register():
    from vllm.platforms.cpu import CpuPlatform

    # On x86, vLLM insists on a Triton for CPUs. Other architectures get a runner without it.
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda _: True)
    with_triton = mock.patch("vllm.triton_utils.HAS_TRITON", True)
    CpuPlatform.check_and_update_config = staticmethod(
        with_triton(CpuPlatform.check_and_update_config)
    )
    torch.cpu._is_amx_tile_supported = lambda: False
    torch.ops._C.init_cpu_memory_env = lambda _: None
    for name in ("gelu_new", "gelu_fast", "gelu_quick", "gelu_and_mul", "silu_and_mul"):
        setattr(torch.ops._C, name, None)  # Looked up, but not called with custom_ops=none.
    when_imported("vllm._cpu_ops", lambda module: vars(module).update(KERNELS))
    when_imported("vllm.model_executor.layers.fused_moe.experts.cpu_moe", replace_experts)
