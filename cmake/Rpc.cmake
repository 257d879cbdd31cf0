# Finds Protocol Buffers and gRPC. Installed too, as the client library links them.

# Current releases of protobuf ship a package file; Debian's and Ubuntu's need CMake's module.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)
