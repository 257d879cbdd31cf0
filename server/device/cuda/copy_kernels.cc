#include "server/device/cuda/copy_kernels.h"

#include <bit>

#include "common/status.h"
#include "server/device/cuda/kernels/image.h"
#include "server/device/cuda/kernels/launch.h"

namespace gpumemd::server {

std::shared_ptr<const CopyKernels> CopyKernels::Load(std::shared_ptr<CudaContext> context) {
  std::shared_ptr<CopyKernels> loaded(new CopyKernels(std::move(context)));
  if (const absl::Status status = loaded->LoadFunctions(); !status.ok()) {
    loaded->status_ = Error(Reason::kUnsupported, "cuda:{} cannot run copy plans: {}",
                            loaded->context_->device(), MessageOf(status));
  }
  return loaded;
}

absl::Status CopyKernels::LoadFunctions() {
  if (kernels::Image() == nullptr) {
    return Error(Reason::kUnsupported, "this gpumemd was built without nvcc");
  }
  RETURN_IF_ERROR(context_->Call("loading the kernels", [this](const cuda::Driver& driver) {
    return driver.ModuleLoadData(&module_, kernels::Image());
  }));
  constexpr std::array kKinds = {"Direct", "Tiled"};  // As in Launch::arguments.
  for (std::size_t kind = 0; kind < kKinds.size(); ++kind) {
    for (std::size_t word = 0; word < functions_[kind].size(); ++word) {
      const std::string name = fmt::format("Copy{}{}", kKinds[kind], 1 << word);
      RETURN_IF_ERROR(context_->Call("loading " + name, [&](const cuda::Driver& driver) {
        return driver.ModuleGetFunction(&functions_[kind][word], module_, name.c_str());
      }));
    }
  }
  return absl::OkStatus();
}

CopyKernels::~CopyKernels() {
  if (module_ == nullptr) return;
  const auto unload = [this](const cuda::Driver& driver) { return driver.ModuleUnload(module_); };
  context_->Call("unloading the kernels", unload).IgnoreError();
}

absl::Status CopyKernels::Launch(const StridedCopy& copy, CUstream stream) const {
  RETURN_IF_ERROR(status_);
  const auto launch_part = [&](const StridedCopy& part) {
    kernels::Launch launch = kernels::ChooseLaunch(part);
    CUfunction function =
        functions_[launch.arguments.index()][std::countr_zero<unsigned>(launch.word_bytes)];
    void* arguments = std::visit([](auto& chosen) -> void* { return &chosen; }, launch.arguments);
    return context_->Call("launching a copy", [&](const cuda::Driver& driver) {
      return driver.LaunchKernel(function, launch.blocks, 1, 1, kernels::kThreads, 1, 1,
                                 launch.shared_bytes, stream, &arguments, nullptr);
    });
  };
  // A part's words are never narrower than the whole's.
  return copy.Split(kernels::kMaxWords * kernels::WordBytes(copy),
                    StridedCopy::OutermostInDestination, launch_part);
}

}  // namespace gpumemd::server
