find_package(OpenSSL 3 REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)

add_library(gpumemd_rpc STATIC
  admission.cc call.cc descriptor_service.cc health.cc service.cc
  bundle_calls.cc byte_streams.cc daemon_calls.cc handlers.cc
  acceptor.cc anonymous_calls.cc credentials.cc grpc_log.cc listener.cc server.cc
  silent_connections.cc strangers.cc
  access.cc certificates.cc spelling.cc tenants.cc tenants_file.cc watched_files.cc
  metrics.cc metrics_listener.cc)
# It sets a macro that must come before the first header of OpenSSL.
set_source_files_properties(tenants.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(gpumemd_rpc
  PUBLIC gpumemd_transfer prometheus-cpp::core
  PRIVATE gpumemd_health_proto gpumemd_wire gRPC::grpc++_reflection nlohmann_json::nlohmann_json
          OpenSSL::SSL prometheus-cpp::pull)
if(gRPC_VERSION VERSION_GREATER_EQUAL 1.65) # For grpc_log.cc.
  target_link_libraries(gpumemd_rpc
    PRIVATE absl::log_globals absl::log_initialize absl::log_sink_registry)
endif()
