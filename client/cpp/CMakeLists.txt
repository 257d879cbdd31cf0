add_library(gpumemd_client STATIC
  batch.cc buffer.cc bundle.cc client.cc connection.cc grpc_transfer.cc reference.cc requests.cc
  sequence_numbers.cc stream.cc stripes.cc transport.cc typed_buffer.cc)
add_library(gpumemd::client ALIAS gpumemd_client)
target_include_directories(gpumemd_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(gpumemd_client PUBLIC gpumemd_common PRIVATE gpumemd_wire)
