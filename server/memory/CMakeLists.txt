add_library(gpumemd_memory STATIC
  arena.cc block_pool.cc budget.cc pools.cc queue.cc staging_pool.cc storage.cc timeline.cc)
target_link_libraries(gpumemd_memory PUBLIC gpumemd_device)
