add_library(gpumemd_store STATIC
  bundle.cc bundle_table.cc custody.cc export.cc holder.cc id.cc keeper_link.cc lease.cc
  lease_table.cc parcel.cc record.cc sequencer.cc)
target_link_libraries(gpumemd_store PUBLIC gpumemd_memory)
