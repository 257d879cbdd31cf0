#include "server/device/cuda/kernel_module.h"

#include <bit>

#include "common/base/bytes.h"
#include "common/status.h"
#include "server/device/cuda/block.h"
#include "server/device/cuda/kernels/image.h"
#include "server/device/cuda/kernels/launch.h"
#include "server/device/cuda/kernels/packing.h"

namespace gpumemd::server {

std::shared_ptr<const KernelModule> KernelModule::Load(std::shared_ptr<CudaContext> context,
                                                       std::uint32_t compute_capability_major) {
  std::shared_ptr<KernelModule> loaded(new KernelModule(std::move(context)));
  if (const absl::Status status = loaded->LoadBestImage(compute_capability_major); !status.ok()) {
    loaded->status_ = Error(Reason::kUnsupported, "cuda:{} cannot run copy plans: {}",
                            loaded->context_->device(), MessageOf(status));
  }
  return loaded;
}

absl::Status KernelModule::LoadBestImage(std::uint32_t compute_capability_major) {
  const char* ptx = kernels::Ptx(compute_capability_major);
  if (ptx == nullptr) return Error(Reason::kUnsupported, "this gpumemd was built without nvcc");
  int version = 0;
  RETURN_IF_ERROR(context_->Call("reading the driver's version", [&](const cuda::Driver& driver) {
    return driver.DriverGetVersion(&version);
  }));
  // A driver reads no machine code from a later major release of CUDA than its own.
  if (kernels::Fatbin() != nullptr && version / 1000 >= CUDA_VERSION / 1000) {
    if (LoadImage(kernels::Fatbin()).ok()) return absl::OkStatus();
    Unload();
  }
  absl::Status status = LoadImage(ptx);
  if (status.ok()) return status;
  return Error(Reason::kUnsupported,
               "{}; the kernels need driver {} or later with its PTX compiler, and this driver has "
               "CUDA {}.{}",
               MessageOf(status), cuda::kOldestDriver, version / 1000, version % 1000 / 10);
}

absl::Status KernelModule::LoadImage(const void* image) {
  RETURN_IF_ERROR(context_->Call("loading the kernels", [&](const cuda::Driver& driver) {
    return driver.ModuleLoadData(&module_, image);
  }));
  constexpr std::array kKinds = {"Direct", "Tiled"};  // As in Launch::arguments.
  for (std::size_t kind = 0; kind < kKinds.size(); ++kind) {
    for (std::size_t word = 0; word < functions_[kind].size(); ++word) {
      RETURN_IF_ERROR(
          Find(fmt::format("Copy{}{}", kKinds[kind], 1 << word), functions_[kind][word]));
    }
  }
  packing_functions_.clear();
#define GPUMEMD_FIND(name, function) \
  RETURN_IF_ERROR(Find(#name, packing_functions_.emplace_back()));
  GPUMEMD_PACKING_KERNELS(GPUMEMD_FIND)
#undef GPUMEMD_FIND
  return absl::OkStatus();
}

absl::Status KernelModule::Find(const std::string& name, CUfunction& function) {
  return context_->Call("loading " + name, [&](const cuda::Driver& driver) {
    return driver.ModuleGetFunction(&function, module_, name.c_str());
  });
}

void KernelModule::Unload() {
  if (module_ == nullptr) return;
  const auto unload = [this](const cuda::Driver& driver) { return driver.ModuleUnload(module_); };
  context_->Call("unloading the kernels", unload).IgnoreError();
  module_ = nullptr;
}

absl::Status KernelModule::Launch(const StridedCopy& copy, CUstream stream) const {
  RETURN_IF_ERROR(status_);
  const auto launch_part = [&](const StridedCopy& part) {
    kernels::Launch launch =
        kernels::ChooseLaunch(part, {DevicePointer(part.to()), DevicePointer(part.from())});
    CUfunction function =
        functions_[launch.arguments.index()][std::countr_zero<unsigned>(launch.word_bytes)];
    void* arguments = std::visit([](auto& chosen) -> void* { return &chosen; }, launch.arguments);
    return context_->Call("launching a copy", [&](const cuda::Driver& driver) {
      return driver.LaunchKernel(function, launch.blocks, 1, 1, kernels::kThreads, 1, 1,
                                 launch.shared_bytes, stream, &arguments, nullptr);
    });
  };
  // A part's words are never narrower than the whole's.
  return copy.Split(kernels::kMaxWords * copy.word_bytes(), StridedCopy::OutermostInDestination,
                    launch_part);
}

absl::Status KernelModule::Launch(const packing::Call<BlockAddress>& asked, CUstream stream) const {
  RETURN_IF_ERROR(status_);
  packing::KernelCall call{asked.step,
                           asked.format,
                           asked.sections,
                           DevicePointer(asked.plain),
                           DevicePointer(asked.packed),
                           asked.size,
                           DevicePointer(asked.flag),
                           DevicePointer(asked.earlier)};
  CUfunction function = packing_functions_[kernels::KernelOf(call)];
  const auto blocks = RoundUp(kernels::ThreadsOf(call), kernels::kThreads) / kernels::kThreads;
  void* arguments = &call;
  return context_->Call("launching a packing kernel", [&](const cuda::Driver& driver) {
    return driver.LaunchKernel(function, blocks, 1, 1, kernels::kThreads, 1, 1,
                               kernels::kPackingSharedBytes, stream, &arguments, nullptr);
  });
}

}  // namespace gpumemd::server
