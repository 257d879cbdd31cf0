add_executable(empty_call empty_call.cc)
target_link_libraries(empty_call PRIVATE gpumemd_proto)
