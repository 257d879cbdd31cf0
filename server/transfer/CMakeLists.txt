add_library(gpumemd_transfer STATIC
  caller.cc checkpoint_io.cc download.cc engine.cc file_task.cc lane.cc listing.cc load.cc move.cc
  operations.cc parallel.cc publish.cc ticket.cc upload.cc)
target_link_libraries(gpumemd_transfer PUBLIC gpumemd_store PRIVATE gpumemd_format)
add_subdirectory(plan)
