# A project of its own. With gpumemd installed under PREFIX:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.25)
project(gpumemd_examples LANGUAGES CXX)

if(NOT TARGET gpumemd::client)
  find_package(gpumemd 0.1 REQUIRED)
endif()

add_executable(round_trip round_trip.cc)
target_link_libraries(round_trip PRIVATE gpumemd::client)

add_executable(reshard reshard.cc)
target_link_libraries(reshard PRIVATE gpumemd::client)

find_package(Vulkan QUIET)
if(Vulkan_FOUND)
  add_executable(vulkan_import vulkan_import.cc)
  target_link_libraries(vulkan_import PRIVATE gpumemd::client Vulkan::Vulkan)
endif()

find_package(GTest CONFIG QUIET)
if(GTest_FOUND)
  add_executable(cache_test cache_test.cc)
  target_link_libraries(cache_test PRIVATE gpumemd::testing GTest::gtest_main)
endif()
