add_library(fake_cuda SHARED driver.cc machine.cc)
target_link_libraries(fake_cuda PRIVATE gpumemd_cuda)
set_target_properties(fake_cuda PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${fake_directory})
