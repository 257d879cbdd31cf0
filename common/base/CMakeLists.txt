add_library(gpumemd_base STATIC
  address.cc descriptor_socket.cc executor.cc gpu_name.cc host.cc layout.cc range.cc ring.cc
  small_file.cc status.cc strings.cc vulkan_segments.cc)
target_include_directories(gpumemd_base PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/common/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(gpumemd_base PUBLIC cxx_std_20)
target_link_libraries(gpumemd_base PUBLIC Threads::Threads)
