#include <deque>
#include <memory>
#include <utility>

#include "client/python/extension/native.h"

namespace gpumemd::python {
namespace {

struct Mapping {
  explicit Mapping(gpumemd_mapping* made) : core(made) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  // A mapping that is still mapped is leaked: freeing it would wait for kernels with the GIL held,
  // even while the interpreter exits.
  ~Mapping() {
    if (!gpumemd_mapping_is_mapped(core)) gpumemd_mapping_free(core);
  }

  gpumemd_mapping* const core;
};

struct VulkanExport {
  std::unique_ptr<gpumemd_vulkan_export, decltype(&gpumemd_vulkan_export_free)> core;
};

std::vector<gpumemd_tensor> TensorsOf(const std::vector<TensorTuple>& tuples) {
  std::vector<gpumemd_tensor> tensors;
  tensors.reserve(tuples.size());
  for (const auto& [name, handle, dtype, shape, strides, offset] : tuples) {
    if (strides.size() != shape.size()) throw nb::value_error("the strides do not match the shape");
    tensors.push_back({name.data(), name.size(), handle ? handle->c_str() : nullptr, dtype,
                       shape.size(), shape.data(), strides.data(), offset});
  }
  return tensors;
}

// Has a Python function make the core's Export calls.
class Exporter {
 public:
  Exporter(NativeCall& call, nb::handle function) : call_(call), function_(function) {}

  gpumemd_exporter Get() {
    const auto enter = [](void* context, const gpumemd_export_request* request,
                          gpumemd_export_response* response) -> gpumemd_error* {
      auto& self = *static_cast<Exporter*>(context);
      if (self.call_.CallBack([&] { *response = self.Call(*request); })) return nullptr;
      return gpumemd_error_new("CANCELLED", "an exception was raised");
    };
    const auto keep_waiting = [](void* context) {
      return static_cast<Exporter*>(context)->call_.CallBack(HandleSignals);
    };
    return {enter, keep_waiting, this};
  }

 private:
  gpumemd_export_response Call(const gpumemd_export_request& request) {
    nb::list handles;
    nb::list places;
    for (std::size_t i = 0; i < request.count; ++i) {
      handles.append(request.handles[i]);
      if (request.wanted_places == nullptr) continue;
      const gpumemd_wanted_place& place = request.wanted_places[i];
      nb::dict fields;
      fields["offset_bytes"] = place.offset_bytes;
      fields["size_bytes"] = place.size_bytes;
      fields["block"] = place.block;
      fields["block_size_bytes"] = place.block_size_bytes;
      fields["block_offset_bytes"] = place.block_offset_bytes;
      places.append(fields);
    }
    const nb::object reply = function_(handles, request.writable, places);

    const auto text = [this](nb::handle message, const char* field) {
      return texts_.emplace_back(nb::cast<std::string>(message.attr(field))).c_str();
    };
    const auto number = [](nb::handle message, const char* field) {
      return nb::cast<std::uint64_t>(message.attr(field));
    };
    blocks_.clear();
    ranges_.clear();
    for (const nb::handle block : reply.attr("blocks")) {
      blocks_.push_back(
          {text(block, "device"), text(block, "device_uuid"), number(block, "size_bytes")});
    }
    for (const nb::handle range : reply.attr("ranges")) {
      ranges_.push_back({static_cast<std::uint32_t>(number(range, "block")),
                         number(range, "offset_bytes"), number(range, "size_bytes")});
    }
    return {text(reply, "ticket"), number(reply, "lock_offset"),
            blocks_.size(),        blocks_.data(),
            ranges_.size(),        ranges_.data()};
  }

  NativeCall& call_;
  const nb::handle function_;
  std::deque<std::string> texts_;
  std::vector<gpumemd_exported_block> blocks_;
  std::vector<gpumemd_exported_range> ranges_;
};

void MakeMapping(Mapping* self, const Session& session, const std::vector<TensorTuple>& tuples,
                 bool writable, nb::handle exporter) {
  const std::vector<gpumemd_tensor> tensors = TensorsOf(tuples);
  gpumemd_mapping* mapping = nullptr;
  NativeCall call;
  call.Run([&] {
    return gpumemd_mapping_new(session.core.get(), tensors.data(), tensors.size(), writable,
                               Exporter(call, exporter).Get(), &mapping);
  });
  new (self) Mapping(mapping);
}

void Remap(const Mapping& self, const Session& session, const std::vector<TensorTuple>& tuples,
           nb::handle exporter) {
  const std::vector<gpumemd_tensor> tensors = TensorsOf(tuples);
  NativeCall call;
  call.Run([&] {
    return gpumemd_mapping_remap(self.core, session.core.get(), tensors.data(), tensors.size(),
                                 Exporter(call, exporter).Get());
  });
}

std::tuple<std::uintptr_t, std::string, std::optional<int>> Locate(const Mapping& self,
                                                                   std::size_t index) {
  const auto [data, device, gpu] = gpumemd_mapping_locate(self.core, index);
  return {std::bit_cast<std::uintptr_t>(data), device, gpu < 0 ? std::nullopt : std::optional(gpu)};
}

void MakeVulkanExport(VulkanExport* self, const Session& session, const char* handle, bool writable,
                      nb::handle exporter) {
  gpumemd_vulkan_export* made = nullptr;
  NativeCall call;
  call.Run([&] {
    return gpumemd_vulkan_export_new(session.core.get(), handle, writable,
                                     Exporter(call, exporter).Get(), &made);
  });
  new (self) VulkanExport{{made, gpumemd_vulkan_export_free}};
}

nb::tuple DescribeVulkanExport(const VulkanExport& self) {
  nb::list allocations;
  for (gpumemd_vulkan_allocation each{};
       gpumemd_vulkan_export_allocation(self.core.get(), allocations.size(), &each);) {
    allocations.append(nb::make_tuple(each.descriptor, each.size, each.offset, each.length));
  }
  return nb::make_tuple(gpumemd_vulkan_export_device(self.core.get()), allocations);
}

void ReleaseVulkanExport(VulkanExport& self) {
  auto core = std::move(self.core);
  RunNative([&core]() -> gpumemd_error* {
    core.reset();
    return nullptr;
  });
}

}  // namespace

void BindMapping(nb::module_& module) {
  nb::class_<Mapping>(module, "Mapping")
      .def("__init__", MakeMapping)
      .def_prop_ro("mapped",
                   [](const Mapping& self) { return gpumemd_mapping_is_mapped(self.core); })
      .def("locate", Locate)
      .def("unmap",
           [](const Mapping& self) { RunNative([&] { return gpumemd_mapping_unmap(self.core); }); })
      .def("remap", Remap);

  nb::class_<VulkanExport>(module, "VulkanExport")
      .def("__init__", MakeVulkanExport)
      .def("describe", DescribeVulkanExport)
      .def("release", ReleaseVulkanExport);

  module.def("find_gpu", [](const char* device, const char* uuid) {
    int ordinal = 0;
    RunNative([&] { return gpumemd_gpu_find(device, uuid, &ordinal); });
    return ordinal;
  });
  module.def("has_mapped_gpus", gpumemd_gpu_in_use);
  module.def("wait_for_kernels", [] { RunNative(gpumemd_gpu_wait); });
  module.def(
      "copy_on_gpu", [](int ordinal, std::uintptr_t to, std::uintptr_t from, std::size_t size) {
        RunNative([&] { return gpumemd_gpu_copy(ordinal, PointerAt(to), PointerAt(from), size); });
      });
}

}  // namespace gpumemd::python
