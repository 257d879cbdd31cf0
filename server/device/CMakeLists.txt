add_library(gpumemd_device STATIC
  backend.cc device.cc gpu_presence.cc strided_copy.cc
  cpu/cpu_device.cc cpu/host_block.cc cpu/host_memory_limiter.cc cpu/packing.cc cpu/patch.cc
  cpu/private_block.cc cpu/strided.cc)
# It counts on the compiler to vectorize its loops.
set_source_files_properties(cpu/packing.cc PROPERTIES
  COMPILE_OPTIONS -O3 SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(gpumemd_device PUBLIC gpumemd_common)
if(GPUMEMD_HAS_CUDA)
  target_sources(gpumemd_device PRIVATE
    cuda/block.cc cuda/completion_flags.cc cuda/context.cc cuda/kernel_module.cc
    cuda/cuda_device.cc cuda/stream.cc cuda/kernels/image.cc cuda/kernels/launch.cc
    cuda/kernels/tiling.cc)
  target_link_libraries(gpumemd_device PRIVATE gpumemd_cuda)
  gpumemd_embed_kernels(cuda/kernels/kernels.cu cuda/kernels/image.cc)
else()
  target_sources(gpumemd_device PRIVATE cuda/not_built.cc)
endif()
if(GPUMEMD_HAS_VULKAN)
  target_sources(gpumemd_device PRIVATE
    vulkan/block.cc vulkan/commands.cc vulkan/context.cc vulkan/dispatch.cc vulkan/heap.cc
    vulkan/instance.cc vulkan/physical_device.cc vulkan/pipelines.cc vulkan/queues.cc
    vulkan/receipts.cc vulkan/segment.cc vulkan/stream.cc vulkan/vulkan_device.cc vulkan/windows.cc)
  target_include_directories(gpumemd_device SYSTEM PRIVATE ${GPUMEMD_VULKAN_INCLUDE_DIR})
  target_link_libraries(gpumemd_device PRIVATE ${CMAKE_DL_LIBS})
  gpumemd_embed_shaders(gpumemd_device
    vulkan/shaders/contiguous.comp vulkan/shaders/direct.comp vulkan/shaders/fill.comp
    vulkan/shaders/tiled.comp)
else()
  target_sources(gpumemd_device PRIVATE vulkan/not_built.cc)
endif()
