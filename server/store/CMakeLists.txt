add_library(gpumemd_store STATIC
  bundle.cc bundle_table.cc export.cc holder.cc id.cc lease.cc lease_table.cc sequencer.cc)
target_link_libraries(gpumemd_store PUBLIC gpumemd_memory)
