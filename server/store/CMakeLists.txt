add_library(gpumemd_store STATIC
  bundle.cc bundle_table.cc custody.cc descriptor_quota.cc export.cc holder.cc id.cc
  inherited_mappings.cc keeper_link.cc lease.cc lease_table.cc mapping_log.cc open_writes.cc
  own_keeper.cc parcel.cc record.cc sequencer.cc)
target_link_libraries(gpumemd_store PUBLIC gpumemd_keeper gpumemd_memory)
