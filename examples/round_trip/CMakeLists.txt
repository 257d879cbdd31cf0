# A project of its own. With gpumemd installed under PREFIX:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.25)
project(round_trip LANGUAGES CXX)

if(NOT TARGET gpumemd::client)
  find_package(gpumemd 0.1 REQUIRED)
endif()

add_executable(round_trip round_trip.cc)
target_link_libraries(round_trip PRIVATE gpumemd::client)
