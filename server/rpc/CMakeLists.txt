add_library(gpumemd_rpc STATIC
  acceptor.cc bundle_streams.cc byte_streams.cc call.cc
  descriptor_service.cc handlers.cc health.cc listener.cc server.cc service.cc)
target_link_libraries(gpumemd_rpc
  PUBLIC gpumemd_transfer PRIVATE gpumemd_health_proto gpumemd_wire gRPC::grpc++_reflection)
