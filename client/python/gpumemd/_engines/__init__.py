"""Serving engines on the daemon's memory. The package gpumemd_plugins leads here.

The first engine loads a model in its own way, and publishes the processed tensors with a record of
what else loading changed (builder, record). Every engine, the first too, constructs an empty model
and restores that (shared_model). The folders vllm and sglang hold what is particular to each.
"""
