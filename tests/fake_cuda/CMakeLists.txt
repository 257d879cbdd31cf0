add_library(fake_cuda SHARED driver.cc kernels.cc machine.cc)
# Every thread of every launch runs there.
set_source_files_properties(kernels.cc PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(fake_cuda PRIVATE gpumemd_cuda)
set_target_properties(fake_cuda PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${fake_directory})
if(GPUMEMD_SANITIZE)
  # LeakSanitizer misreads a loaded library's dynamic TLS at some heap addresses, and
  # crashes (google/sanitizers#1322). With this model there is none.
  target_compile_options(fake_cuda PRIVATE -ftls-model=initial-exec)
endif()
