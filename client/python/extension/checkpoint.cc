#include <algorithm>
#include <map>
#include <span>

#include "client/python/extension/native.h"

namespace gpumemd::python {
namespace {

const gpumemd_checkpoint_contents& ContentsOf(const Checkpoint& self) {
  return *gpumemd_checkpoint_describe(self.core.get());
}

void OpenCheckpoint(Checkpoint* self, const nb::bytes& path) {
  gpumemd_checkpoint* checkpoint = nullptr;
  RunNative([&, text = path.c_str()] { return gpumemd_checkpoint_open(text, &checkpoint); });
  new (self) Checkpoint{{checkpoint, gpumemd_checkpoint_free}};
}

void OpenShards(Checkpoint* self, const std::vector<nb::bytes>& paths) {
  std::vector<const char*> texts(paths.size());
  std::ranges::transform(paths, texts.begin(), &nb::bytes::c_str);
  gpumemd_checkpoint* checkpoint = nullptr;
  RunNative(
      [&] { return gpumemd_checkpoint_open_shards(texts.data(), texts.size(), &checkpoint); });
  new (self) Checkpoint{{checkpoint, gpumemd_checkpoint_free}};
}

nb::dict CollectFiles(const std::function<gpumemd_error*(gpumemd_file_sink)>& read) {
  using Files = std::map<std::string, std::string>;
  Files files;
  const auto take = [](void* context, const char* path, const void* data, std::size_t size) {
    (*static_cast<Files*>(context))[path].assign(static_cast<const char*>(data), size);
  };
  RunNative([&] { return read({take, &files}); });
  nb::dict contents;
  for (const auto& [path, bytes] : files) {
    contents[path.c_str()] = nb::bytes(bytes.data(), bytes.size());
  }
  return contents;
}

std::vector<TensorTuple> TensorsIn(const Checkpoint& self) {
  const gpumemd_checkpoint_contents& contents = ContentsOf(self);
  std::vector<TensorTuple> tuples;
  for (const gpumemd_tensor& tensor : std::span(contents.tensors, contents.tensor_count)) {
    tuples.emplace_back(std::string(tensor.name, tensor.name_size), std::nullopt, tensor.dtype,
                        std::vector(tensor.shape, tensor.shape + tensor.rank),
                        std::vector(tensor.strides, tensor.strides + tensor.rank),
                        tensor.offset_bytes);
  }
  return tuples;
}

nb::dict MetadataIn(const Checkpoint& self) {
  const gpumemd_checkpoint_contents& contents = ContentsOf(self);
  nb::dict metadata;
  for (const gpumemd_metadata_entry& entry :
       std::span(contents.metadata, contents.metadata_count)) {
    metadata[nb::str(entry.key, entry.key_size)] = nb::str(entry.value, entry.value_size);
  }
  return metadata;
}

}  // namespace

void BindCheckpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def("__init__", OpenCheckpoint)
      .def("__init__", OpenShards)
      .def_prop_ro("size", [](const Checkpoint& self) { return ContentsOf(self).image_bytes; })
      .def("tensors", TensorsIn)
      .def("metadata", MetadataIn)
      .def("read",
           [](const Checkpoint& self, std::uint64_t offset, std::uintptr_t address,
              std::size_t size) {
             RunNative([&] {
               return gpumemd_checkpoint_read(self.core.get(), offset, PointerAt(address), size);
             });
           })
      .def("side_files",
           [](const Checkpoint& self) {
             return CollectFiles(
                 std::bind_front(gpumemd_checkpoint_read_side_files, self.core.get()));
           })
      .def("expect_unchanged",
           [](const Checkpoint& self) {
             RunNative([&] { return gpumemd_checkpoint_expect_unchanged(self.core.get()); });
           })
      .def("close", [](Checkpoint& self) { self.core = nullptr; });
  module.def("side_files", [](const nb::bytes& folder) {
    return CollectFiles(std::bind_front(gpumemd_folder_read_side_files, folder.c_str()));
  });
  module.def("is_stamped", [](const nb::bytes& path) {
    bool stamped = false;
    RunNative([&, text = path.c_str()] { return gpumemd_file_is_stamped(text, &stamped); });
    return stamped;
  });
}

}  // namespace gpumemd::python
