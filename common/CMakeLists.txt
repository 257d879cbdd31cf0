add_library(gpumemd_common STATIC
  address.cc chunk.cc descriptor_socket.cc device_name.cc executor.cc host.cc process.cc range.cc
  size.cc status.cc tensor_layout.cc unix_listener.cc)
target_include_directories(gpumemd_common PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(gpumemd_common PUBLIC cxx_std_20)
target_compile_definitions(gpumemd_common PUBLIC
  $<BUILD_INTERFACE:GPUMEMD_VERSION="${PROJECT_VERSION}">)
target_link_libraries(gpumemd_common PUBLIC
  absl::flat_hash_map absl::status absl::statusor absl::strings fmt::fmt Threads::Threads)

add_library(gpumemd_wire STATIC wire/messages.cc wire/transport.cc)
target_link_libraries(gpumemd_wire PUBLIC gpumemd_common gpumemd_proto PRIVATE absl::synchronization)

if(GPUMEMD_HAS_CUDA)
  add_library(gpumemd_cuda STATIC cuda/driver.cc cuda/virtual_memory.cc)
  target_include_directories(gpumemd_cuda SYSTEM PUBLIC
    $<BUILD_INTERFACE:${GPUMEMD_CUDA_INCLUDE_DIR}>)
  target_link_libraries(gpumemd_cuda PUBLIC gpumemd_common ${CMAKE_DL_LIBS})
endif()

add_subdirectory(cli)
add_subdirectory(format)
