// The scalar fields of the public structs. They have the same names in the protocol and
// in gpumemctl's JSON, so each conversion applies a macro F to one of these lists.

#pragma once

// clang-format off
#define GPUMEMD_LIMITS_FIELDS(F) \
  F(message_bytes) F(batch_operations) F(batch_download_bytes) F(queued_operations) \
  F(bundle_tensors) F(manifest_bytes) F(leases) F(bundles) F(calls_in_flight) F(handles) \
  F(streams) F(events) F(plans) F(claims) F(exports) F(plan_shards) F(bookkeeping_bytes)
#define GPUMEMD_DAEMON_FIELDS(F) \
  F(version) F(instance) F(backend) F(backend_reason) F(tenant) F(may_map) F(has_state_dir)
#define GPUMEMD_DEVICE_FIELDS(F) \
  F(id) F(name) F(uuid) F(total_bytes) F(free_bytes) F(compute_capability_major) \
  F(compute_capability_minor) F(multiprocessors) F(warp_size) F(threads_per_block) \
  F(threads_per_multiprocessor) F(blocks_per_multiprocessor) F(registers_per_multiprocessor) \
  F(shared_bytes_per_multiprocessor) F(fp64) F(unified_addressing) F(managed_memory) \
  F(tensor_cores) F(bf16) F(vmm_export) F(pins_shared_memory) F(driver) F(driver_uuid) \
  F(vulkan_memory_type)
#define GPUMEMD_MEMORY_FIELDS(F) \
  F(used_bytes) F(reserved_bytes) F(exported_bytes) F(pinned_bytes) F(staging_bytes)
#define GPUMEMD_DEVICE_USAGE_FIELDS(F) F(cached_bytes) F(limit_bytes) F(pinned_limit_bytes)
#define GPUMEMD_USAGE_FIELDS(F) F(leases) F(handles) F(bundles) F(unkept_bundles)
#define GPUMEMD_STRANDED_FIELDS(F) F(tenant) F(name) F(cause)
#define GPUMEMD_TENANT_USAGE_FIELDS(F) \
  F(leases) F(bundles) F(bundle_bytes) F(host_bytes) F(disk_bytes) F(disk_limit_bytes) F(hits) \
  F(evictions) F(wakes) F(wake_us)
#define GPUMEMD_LEASE_FIELDS(F) F(id) F(tenant) F(label) F(peer) F(handles) F(ended)
#define GPUMEMD_BUFFER_FIELDS(F) F(handle) F(device) F(size_bytes) F(read_only) F(pinned)
#define GPUMEMD_BUNDLE_FIELDS(F) \
  F(name) F(version) F(tensor_count) F(holder_count) F(source_path) F(moved) F(kept) \
  F(host_bytes) F(disk_bytes) F(locked) F(durable) F(hits) F(evictions) F(wakes) F(wake_us) \
  F(follows)
#define GPUMEMD_MODE_FIELDS(F) F(extent) F(stride) F(shard_count) F(block_size) F(block_stride)
// clang-format on
