add_library(gpumemd_transfer STATIC
  caller.cc download.cc engine.cc lane.cc listing.cc load.cc move.cc operations.cc
  parallel.cc publish.cc upload.cc)
target_link_libraries(gpumemd_transfer PUBLIC gpumemd_store PRIVATE gpumemd_format)
add_subdirectory(plan)
