find_package(OpenSSL REQUIRED)

add_library(gpumemd_client STATIC
  session/calls.cc session/connection.cc session/health.cc session/lease.cc
  session/lease_manager.cc session/recovery.cc session/release_queue.cc session/tls.cc
  session/transport.cc
  objects/batch.cc objects/buffer.cc objects/client.cc objects/copy_plan.cc objects/exporter.cc
  objects/reference.cc objects/requests.cc objects/stream.cc objects/typed_buffer.cc
  transfer/grpc_transfer.cc transfer/multi_call_write.cc transfer/pinned_ranges.cc
  transfer/stripes.cc transfer/transfer.cc
  bundles/bundle.cc bundles/bundle_mapping.cc bundles/load.cc bundles/manifest.cc
  bundles/residency.cc bundles/waits.cc
  tensor/copy.cc tensor/sharded.cc tensor/transfer.cc tensor/views.cc)
add_library(gpumemd::client ALIAS gpumemd_client)
target_include_directories(gpumemd_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(gpumemd_client PUBLIC gpumemd_common
  PRIVATE gpumemd_core_static gpumemd_wire OpenSSL::SSL)

add_library(gpumemd_testing STATIC testing/test_daemon.cc)
add_library(gpumemd::testing ALIAS gpumemd_testing)
target_link_libraries(gpumemd_testing PUBLIC gpumemd_client)
target_compile_definitions(gpumemd_testing INTERFACE
  $<BUILD_INTERFACE:GPUMEMD_DAEMON_PATH="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/gpumemd">
  $<INSTALL_INTERFACE:GPUMEMD_DAEMON_PATH="$<INSTALL_PREFIX>/${CMAKE_INSTALL_BINDIR}/gpumemd">)
