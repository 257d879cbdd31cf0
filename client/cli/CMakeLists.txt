add_executable(gpumemctl bench.cc files.cc inspect.cc main.cc output.cc store.cc)
target_link_libraries(gpumemctl PRIVATE gpumemd_client CLI11::CLI11 nlohmann_json::nlohmann_json)
