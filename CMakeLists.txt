cmake_minimum_required(VERSION 3.25)
project(gpumemd VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "A daemon that owns a host's GPU memory and serves it over gRPC")

option(GPUMEMD_CUDA "Build the CUDA backend if the toolkit's headers are found" ON)
option(GPUMEMD_VULKAN "Build the Vulkan backend if its headers and glslang are found" ON)
option(GPUMEMD_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(GPUMEMD_WERROR "Treat warnings as errors" OFF)
set(GPUMEMD_CUDA_ARCHITECTURES "" CACHE STRING
    "A value of nvcc's -arch, such as sm_90 or all-major, for which to embed machine code too")
set(GPUMEMD_SANITIZE "" CACHE STRING "The value of -fsanitize, if any")

include(GNUInstallDirs)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME programs)
include(cmake/Toolchain.cmake)
include(cmake/Cuda.cmake)
find_package(Threads REQUIRED)

# These need only a compiler, and the CUDA driver's headers.
add_subdirectory(common/base)
add_subdirectory(common/cuda)
add_subdirectory(common/format)
add_subdirectory(client/core)
if(SKBUILD) # pip is building the Python package.
  add_subdirectory(client/python)
  return()
endif()

include(cmake/Dependencies.cmake)
include(cmake/Vulkan.cmake)
add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(server)
add_subdirectory(client/cpp)
add_subdirectory(client/cli)
include(cmake/Install.cmake)
if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(examples/cpp)
  include(cmake/Package.cmake)
endif()

if(GPUMEMD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
