add_library(gpumemd_format STATIC
  checkpoint.cc file.cc file_kind.cc file_tree.cc gguf.cc hub_cache.cc image.cc json_reader.cc
  local_file.cc model_config.cc model_folder.cc npy.cc safetensors.cc shard_index.cc side_files.cc
  weight_files.cc)
target_link_libraries(gpumemd_format PUBLIC gpumemd_base)
