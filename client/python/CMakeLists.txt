# What pip builds beside the Python files: the extension, and the protocol's descriptors.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

# With nanobind's backend in a package of its own, one binary serves every Python from 3.10 on.
nanobind_add_module(_core BACKEND_MODULE nanobind_backend NB_DOMAIN gpumemd NB_SUPPRESS_WARNINGS
  extension/checkpoint.cc extension/dlpack.cc extension/mapping.cc extension/native.cc
  extension/session.cc)
target_link_libraries(_core PRIVATE gpumemd_core_static)
target_link_options(_core PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/extension/exports.map)
install(TARGETS _core DESTINATION gpumemd)

file(GLOB protos ${PROJECT_SOURCE_DIR}/proto/gpumemd/v1/*.proto)
add_custom_command(
  OUTPUT protocol.binpb DEPENDS ${protos} VERBATIM
  COMMAND Python::Interpreter -m grpc_tools.protoc --proto_path=${PROJECT_SOURCE_DIR}/proto
          --descriptor_set_out=protocol.binpb --include_imports gpumemd/v1/service.proto)
add_custom_target(protocol ALL DEPENDS protocol.binpb)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/protocol.binpb DESTINATION gpumemd)
