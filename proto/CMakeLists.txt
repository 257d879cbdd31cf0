set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

foreach(name batch bundle daemon memory service)
  list(APPEND protos ${CMAKE_CURRENT_SOURCE_DIR}/gpumemd/v1/${name}.proto)
  list(APPEND sources ${generated}/gpumemd/v1/${name}.pb.cc ${generated}/gpumemd/v1/${name}.pb.h)
endforeach()
list(APPEND sources
     ${generated}/gpumemd/v1/service.grpc.pb.cc ${generated}/gpumemd/v1/service.grpc.pb.h)

add_custom_command(
  OUTPUT ${sources}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out ${generated} ${protos}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --grpc_out ${generated}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          ${CMAKE_CURRENT_SOURCE_DIR}/gpumemd/v1/service.proto
  DEPENDS ${protos}
  COMMENT "Generating the protocol's C++ code")

add_library(gpumemd_proto STATIC ${sources})
target_include_directories(gpumemd_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_link_libraries(gpumemd_proto PUBLIC protobuf::libprotobuf gRPC::grpc++)
target_compile_options(gpumemd_proto PRIVATE -w)

install(FILES ${protos} DESTINATION ${CMAKE_INSTALL_DATADIR}/gpumemd/proto/gpumemd/v1)
