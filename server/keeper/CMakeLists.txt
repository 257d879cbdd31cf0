add_library(gpumemd_keeper STATIC keeper.cc record_store.cc rendezvous.cc)
target_link_libraries(gpumemd_keeper PUBLIC gpumemd_common)

add_executable(gpumemd-keeper main.cc)
target_link_libraries(gpumemd-keeper PRIVATE gpumemd_keeper)
