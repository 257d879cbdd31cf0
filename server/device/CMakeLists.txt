add_library(gpumemd_device STATIC
  backend.cc log.cc wait.cc cpu/cpu_device.cc cpu/host_block.cc)
target_link_libraries(gpumemd_device PUBLIC gpumemd_common PRIVATE spdlog::spdlog)
if(GPUMEMD_HAS_CUDA)
  target_sources(gpumemd_device PRIVATE
    cuda/block.cc cuda/context.cc cuda/cuda_device.cc cuda/stream.cc)
  target_link_libraries(gpumemd_device PRIVATE gpumemd_cuda)
else()
  target_sources(gpumemd_device PRIVATE cuda/not_built.cc)
endif()
