add_executable(empty_call empty_call.cc)
target_link_libraries(empty_call PRIVATE gpumemd_proto)

add_executable(scale scale.cc)
target_link_libraries(scale PRIVATE gpumemd::testing)

if(GPUMEMD_HAS_CUDA)
  foreach(program map_time open_time)
    add_executable(${program} ${program}.cc)
    target_link_libraries(${program} PRIVATE gpumemd::client gpumemd_cuda)
  endforeach()
endif()
