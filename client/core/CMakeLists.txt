# The C++ client and the Python extension link this. It links neither gRPC, protobuf nor Abseil: an
# engine's process may have other releases of those, and `pip install` should need only a compiler.
add_library(gpumemd_core_static STATIC
  c_api.cc c_api_files.cc close_on_fork_fd.cc credentials.cc descriptor_client.cc export_ticket.cc
  local_call.cc mapping.cc placement.cc reservation.cc ring_client.cc ring_pool.cc
  sequence_numbers.cc session.cc streaming_copy.cc stripe_pipeline.cc transfer.cc vulkan_export.cc)
target_include_directories(gpumemd_core_static PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(gpumemd_core_static PUBLIC gpumemd_base gpumemd_format)
if(GPUMEMD_HAS_CUDA)
  target_sources(gpumemd_core_static PRIVATE gpu.cc)
  target_link_libraries(gpumemd_core_static PRIVATE gpumemd_cuda)
else()
  target_sources(gpumemd_core_static PRIVATE gpu_not_built.cc)
endif()
if(SKBUILD)
  return()
endif()

# For other languages: libgpumemd_core.so, which shows only the functions of gpumemd/core.h.
add_library(gpumemd_core SHARED $<TARGET_OBJECTS:gpumemd_core_static>)
add_library(gpumemd::core ALIAS gpumemd_core)
target_include_directories(gpumemd_core INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(gpumemd_core PRIVATE gpumemd_core_static)
target_link_options(gpumemd_core PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete)
set_target_properties(gpumemd_core PROPERTIES SOVERSION 0 LINKER_LANGUAGE CXX)
