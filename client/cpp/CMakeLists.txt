find_package(OpenSSL REQUIRED)

add_library(gpumemd_client STATIC
  batch.cc buffer.cc bundle.cc bundle_mapping.cc client.cc close_on_fork_fd.cc connection.cc
  copy_plan.cc credentials.cc drops.cc grpc_transfer.cc health.cc lease.cc load.cc manifest.cc
  multi_call_write.cc placement.cc recovery.cc reference.cc relocation.cc requests.cc
  sequence_numbers.cc small_file.cc stream.cc stripes.cc tls.cc transport.cc typed_buffer.cc waits.cc
  local/descriptor_client.cc local/export.cc local/mapper.cc local/reservation.cc local/staging.cc
  local/streaming_copy.cc local/transfer.cc
  tensor/copy.cc tensor/sharded.cc tensor/transfer.cc tensor/views.cc)
add_library(gpumemd::client ALIAS gpumemd_client)
target_include_directories(gpumemd_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(gpumemd_client PUBLIC gpumemd_common
  PRIVATE gpumemd_format gpumemd_wire OpenSSL::SSL)
if(GPUMEMD_HAS_CUDA)
  target_sources(gpumemd_client PRIVATE local/gpu.cc)
  target_link_libraries(gpumemd_client PRIVATE gpumemd_cuda)
else()
  target_sources(gpumemd_client PRIVATE local/gpu_not_built.cc)
endif()

add_library(gpumemd_testing STATIC testing/test_daemon.cc)
add_library(gpumemd::testing ALIAS gpumemd_testing)
target_link_libraries(gpumemd_testing PUBLIC gpumemd_client)
target_compile_definitions(gpumemd_testing INTERFACE
  $<BUILD_INTERFACE:GPUMEMD_DAEMON_PATH="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/gpumemd">
  $<INSTALL_INTERFACE:GPUMEMD_DAEMON_PATH="$<INSTALL_PREFIX>/${CMAKE_INSTALL_BINDIR}/gpumemd">)
