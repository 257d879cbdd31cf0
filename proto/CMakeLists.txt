set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

# A library of the C++ code for .proto files, named without their ending. The first has a service.
function(add_proto_library target service)
  set(sources ${generated}/${service}.grpc.pb.cc ${generated}/${service}.grpc.pb.h)
  foreach(name ${service} ${ARGN})
    list(APPEND protos ${CMAKE_CURRENT_SOURCE_DIR}/${name}.proto)
    list(APPEND sources ${generated}/${name}.pb.cc ${generated}/${name}.pb.h)
  endforeach()
  add_custom_command(
    OUTPUT ${sources}
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out ${generated} ${protos}
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --grpc_out ${generated}
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
            ${CMAKE_CURRENT_SOURCE_DIR}/${service}.proto
    DEPENDS ${protos}
    COMMENT "Generating C++ for ${service}.proto")
  # For tests and tools that work from descriptors.
  cmake_path(GET service FILENAME stem)
  set(protoset ${PROJECT_BINARY_DIR}/${stem}.protoset)
  add_custom_command(
    OUTPUT ${protoset}
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --include_imports -o ${protoset} ${protos}
    DEPENDS ${protos})
  add_library(${target} STATIC ${sources} ${protoset})
  target_include_directories(${target} SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf gRPC::grpc++)
  target_compile_options(${target} PRIVATE -w)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF) # protoc repeats its file-local names.
endfunction()

add_proto_library(gpumemd_proto
  gpumemd/v1/service gpumemd/v1/batch gpumemd/v1/bundle gpumemd/v1/daemon gpumemd/v1/memory
  gpumemd/v1/plan gpumemd/v1/tier)
add_proto_library(gpumemd_peer_proto gpumemd/v1/peer)
add_proto_library(gpumemd_health_proto grpc/health/v1/health)

install(DIRECTORY gpumemd DESTINATION ${CMAKE_INSTALL_DATADIR}/gpumemd/proto)
