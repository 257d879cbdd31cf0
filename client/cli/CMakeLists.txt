find_package(OpenSSL REQUIRED)

add_executable(gpumemctl
  bench.cc exit_status.cc file_plan.cc files.cc get.cc inspect.cc interruption.cc json.cc main.cc
  progress_bar.cc snapshot.cc status.cc store.cc tables.cc tensor_reader.cc tensor_table.cc text.cc
  top.cc
  doctor/credentials.cc doctor/daemon.cc doctor/doctor.cc doctor/host.cc doctor/socket.cc)
target_link_libraries(gpumemctl PRIVATE
  gpumemd_cli gpumemd_client gpumemd_format absl::time nlohmann_json::nlohmann_json OpenSSL::Crypto)
if(GPUMEMD_HAS_CUDA)
  target_sources(gpumemctl PRIVATE doctor/gpus.cc)
  target_link_libraries(gpumemctl PRIVATE gpumemd_cuda)
else()
  target_sources(gpumemctl PRIVATE doctor/gpus_not_built.cc)
endif()
gpumemd_add_documents(gpumemctl 1 "inspect a gpumemd daemon, and load models into it" docs/cli.md)
