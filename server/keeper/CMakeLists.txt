add_library(gpumemd_keeper STATIC keeper.cc rendezvous.cc shelf.cc)
target_link_libraries(gpumemd_keeper PUBLIC gpumemd_common)

add_executable(gpumemd-keeper main.cc)
target_link_libraries(gpumemd-keeper PRIVATE gpumemd_keeper)
