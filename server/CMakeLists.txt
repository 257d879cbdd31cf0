# Each layer links only the one below it.

add_library(gpumemd_device STATIC
  device/backend.cc device/log.cc device/wait.cc device/cpu/cpu_device.cc device/cpu/host_block.cc)
target_link_libraries(gpumemd_device PUBLIC gpumemd_common PRIVATE spdlog::spdlog)
if(GPUMEMD_HAS_CUDA)
  target_sources(gpumemd_device PRIVATE
    device/cuda/block.cc device/cuda/context.cc device/cuda/cuda_device.cc device/cuda/stream.cc)
  target_link_libraries(gpumemd_device PRIVATE gpumemd_cuda)
else()
  target_sources(gpumemd_device PRIVATE device/cuda/not_built.cc)
endif()

add_library(gpumemd_memory STATIC
  memory/arena.cc memory/block_pool.cc memory/executor.cc memory/pools.cc memory/queue.cc
  memory/staging_pool.cc memory/storage.cc memory/timeline.cc)
target_link_libraries(gpumemd_memory PUBLIC gpumemd_device)

add_library(gpumemd_store STATIC
  store/bundle_table.cc store/export.cc store/id.cc store/lease.cc store/lease_table.cc
  store/sequencer.cc)
target_link_libraries(gpumemd_store PUBLIC gpumemd_memory)

add_library(gpumemd_transfer STATIC
  transfer/caller.cc transfer/download.cc transfer/engine.cc transfer/lane.cc
  transfer/operations.cc transfer/publish.cc transfer/upload.cc)
target_link_libraries(gpumemd_transfer PUBLIC gpumemd_store)

add_library(gpumemd_rpc STATIC
  rpc/acceptor.cc rpc/bundle_streams.cc rpc/byte_streams.cc rpc/call.cc
  rpc/descriptor_service.cc rpc/handlers.cc rpc/health.cc rpc/listener.cc rpc/server.cc rpc/service.cc)
target_link_libraries(gpumemd_rpc
  PUBLIC gpumemd_transfer PRIVATE gpumemd_health_proto gpumemd_wire gRPC::grpc++_reflection)

add_executable(gpumemd main.cc options.cc)
target_link_libraries(gpumemd PRIVATE gpumemd_rpc absl::synchronization CLI11::CLI11)
# gRPC allocates a buffer for each read and frees it on another thread. glibc either gives such
# buffers back, to fault them in again, or keeps a peak of them for each thread.
find_library(TCMALLOC tcmalloc_minimal)
if(TCMALLOC AND NOT GPUMEMD_SANITIZE)
  target_link_libraries(gpumemd PRIVATE ${TCMALLOC})
elseif(NOT GPUMEMD_SANITIZE)
  message(NOTICE "tcmalloc was not found: gpumemd will be slower and use more host memory")
endif()
# Reflection needs the service's descriptor, which nothing would pull out of a static library.
target_sources(gpumemd PRIVATE $<TARGET_OBJECTS:gpumemd_proto>)
