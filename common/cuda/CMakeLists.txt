if(GPUMEMD_HAS_CUDA)
  add_library(gpumemd_cuda STATIC driver.cc virtual_memory.cc)
  target_include_directories(gpumemd_cuda SYSTEM PUBLIC
    $<BUILD_INTERFACE:${GPUMEMD_CUDA_INCLUDE_DIR}>)
  target_link_libraries(gpumemd_cuda PUBLIC gpumemd_base ${CMAKE_DL_LIBS})
endif()
