# find_package(gpumemd) gives the target gpumemd::client.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(absl CONFIG)
find_dependency(fmt CONFIG)
find_dependency(OpenSSL)
include(${CMAKE_CURRENT_LIST_DIR}/Rpc.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/gpumemdTargets.cmake)
