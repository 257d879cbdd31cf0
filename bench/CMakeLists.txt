add_executable(empty_call empty_call.cc)
target_link_libraries(empty_call PRIVATE gpumemd_wire)

add_executable(crowds crowds.cc)
target_link_libraries(crowds PRIVATE gpumemd::testing)

if(GPUMEMD_HAS_CUDA)
  add_executable(map_time map_time.cc)
  target_link_libraries(map_time PRIVATE gpumemd::client gpumemd_cuda)
  add_executable(small_calls small_calls.cc)
  target_link_libraries(small_calls PRIVATE gpumemd::client gpumemd_cuda)
endif()
