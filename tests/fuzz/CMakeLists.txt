# A project of its own, for scripts/fuzz: it needs Clang, and nothing of gRPC or CUDA.

cmake_minimum_required(VERSION 3.25)
project(gpumemd_fuzz CXX)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)

set(GPUMEMD_SANITIZE address,undefined)
include(${root}/cmake/Toolchain.cmake)
find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(CURL REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(pugixml CONFIG REQUIRED)
add_compile_options(-gline-tables-only -D_GLIBCXX_ASSERTIONS)

add_compile_definitions(GPUMEMD_VERSION="fuzz")
include_directories(${root} ${root}/common/include)
link_libraries(absl::flat_hash_map absl::statusor absl::strings CURL::libcurl fmt::fmt
               OpenSSL::Crypto pugixml::pugixml Threads::Threads)

# Adds code to fuzz, from patterns. What one call adds is compiled as one file, as headers take
# most of the time.
add_library(subject STATIC no_log.cc)
target_compile_options(subject PRIVATE -fsanitize=fuzzer-no-link)
set_target_properties(subject PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
function(add_subject folder)
  list(TRANSFORM ARGN PREPEND ${root}/${folder}/ OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  cmake_path(GET folder FILENAME group)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
  target_sources(subject PRIVATE ${sources})
endfunction()

add_subject(common *.cc base/*.cc ../server/keeper/rendezvous.cc ../server/keeper/record_store.cc)
add_subject(common/format *.cc)
add_subject(server/device backend.cc device.cc gpu_presence.cc strided_copy.cc cpu/*.cc
            cuda/not_built.cc vulkan/not_built.cc ../sync/*.cc)
add_subject(server/memory *.cc ../ordering/*.cc ../tenancy/*.cc)
add_subject(server/leases *.cc ../catalogue/*.cc ../persistence/*.cc)
add_subject(server/peers *.cc ../sources/*.cc ../tiers/*.cc ../transfer/*.cc)
add_subject(server/operations buffers.cc bundles.cc checkpoint_*.cc copies.cc exports.cc file_task.cc
            load.cc move.cc peer_source.cc publish.cc residency.cc streams.cc striped_copy.cc
            ../dispatch/*.cc ../engine/*.cc ../transport/ring/*.cc ../transport/socket/*.cc)

foreach(target chunk descriptors gguf json keeper npy patch record requests ring safetensors
               shard_index url)
  add_executable(${target} ${target}.cc)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  target_link_libraries(${target} PRIVATE subject nlohmann_json::nlohmann_json)
  target_link_options(${target} PRIVATE -fsanitize=fuzzer)
endforeach()
