# A project of its own, for scripts/fuzz: it needs Clang, and nothing of gRPC or CUDA.

cmake_minimum_required(VERSION 3.25)
project(gpumemd_fuzz CXX)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)

set(GPUMEMD_SANITIZE address,undefined)
include(${root}/cmake/Toolchain.cmake)
find_package(absl CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
# Clang 18 changed how it names some templates, which Abseil's packages have from GCC. It also warns
# of what GCC 12's own library calls.
add_compile_options(-gline-tables-only -D_GLIBCXX_ASSERTIONS -fclang-abi-compat=17
                    -Wno-deprecated-declarations)

set(sources status.cc tensor_layout.cc format/file_kind.cc format/json_reader.cc format/npy.cc
            format/safetensors.cc format/shard_index.cc)
list(TRANSFORM sources PREPEND ${root}/common/)
add_library(parsers STATIC ${sources})
set_target_properties(parsers PROPERTIES UNITY_BUILD ON)  # Headers are most of the time to compile.
target_compile_options(parsers PRIVATE -fsanitize=fuzzer-no-link)
target_include_directories(parsers PUBLIC ${root} ${root}/common/include)
target_link_libraries(parsers PUBLIC absl::flat_hash_set absl::statusor absl::strings fmt::fmt)

foreach(target json npy safetensors shard_index)
  add_executable(${target} ${target}.cc)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  target_link_libraries(${target} PRIVATE parsers nlohmann_json::nlohmann_json)
  target_link_options(${target} PRIVATE -fsanitize=fuzzer)
endforeach()
