add_subdirectory(keeper)

# Each layer links only the one before it.
add_subdirectory(device)
add_subdirectory(memory)
add_subdirectory(store)
add_subdirectory(transfer)
add_subdirectory(rpc)

find_package(tomlplusplus CONFIG REQUIRED)
add_executable(gpumemd config.cc flag_values.cc main.cc options.cc)
target_link_libraries(gpumemd
  PRIVATE gpumemd_cli gpumemd_rpc tomlplusplus::tomlplusplus)
gpumemd_install_documents(gpumemd 8)
# gRPC allocates a buffer for each read and frees it on another thread. glibc either gives such
# buffers back, to fault them in again, or keeps a peak of them for each thread.
find_library(TCMALLOC tcmalloc_minimal)
if(TCMALLOC AND NOT GPUMEMD_SANITIZE)
  target_link_libraries(gpumemd PRIVATE ${TCMALLOC})
elseif(NOT GPUMEMD_SANITIZE)
  message(NOTICE "tcmalloc was not found: gpumemd will be slower and use more host memory")
endif()
# Reflection needs the service's descriptor, which nothing would pull out of a static library.
target_sources(gpumemd PRIVATE $<TARGET_OBJECTS:gpumemd_proto>)
