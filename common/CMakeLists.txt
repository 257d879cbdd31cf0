add_library(gpumemd_common STATIC
  chunk.cc device_name.cc process.cc size.cc spelling.cc status.cc tensor_layout.cc
  unix_listener.cc)
target_compile_definitions(gpumemd_common PUBLIC
  $<BUILD_INTERFACE:GPUMEMD_VERSION="${PROJECT_VERSION}">)
target_link_libraries(gpumemd_common PUBLIC
  gpumemd_base absl::flat_hash_map absl::status absl::statusor absl::strings fmt::fmt)

add_library(gpumemd_wire STATIC wire/messages.cc wire/transport.cc)
target_link_libraries(gpumemd_wire PUBLIC gpumemd_common gpumemd_proto PRIVATE absl::synchronization)

add_subdirectory(cli)
