add_executable(scenario_client client.cc)
target_link_libraries(scenario_client PRIVATE gpumemd::client)
