#include "server/device/cuda/cuda_device.h"

#include "common/status.h"
#include "server/device/cuda/block.h"
#include "server/device/cuda/kernel_module.h"
#include "server/device/cuda/stream.h"

namespace gpumemd::server {
namespace {

std::string CudaId(int ordinal) { return fmt::format("cuda:{}", ordinal); }

absl::StatusOr<CUdevice> DeviceAt(const cuda::Driver& driver, int ordinal) {
  CUdevice device = 0;
  RETURN_IF_ERROR(driver.Check(driver.DeviceGet(&device, ordinal), "finding a GPU"));
  return device;
}

absl::StatusOr<DeviceInfo> Describe(const cuda::Driver& driver, CUdevice device, int ordinal) {
  absl::Status status;
  const auto check = [&](CUresult result) { status.Update(driver.Check(result, "asking a GPU")); };
  const auto ask = [&](CUdevice_attribute attribute) {
    int value = 0;
    check(driver.DeviceGetAttribute(&value, attribute, device));
    return static_cast<std::uint32_t>(value);
  };
  ASSIGN_OR_RETURN(std::string name, driver.Name(device));
  std::size_t total = 0;
  check(driver.DeviceTotalMem(&total, device));
  ASSIGN_OR_RETURN(std::string uuid, driver.Uuid(device));
  const std::uint32_t major = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);

  DeviceInfo info{
      .id = CudaId(ordinal),
      .name = std::move(name),
      .uuid = std::move(uuid),
      .total_bytes = total,
      .compute_capability_major = major,
      .compute_capability_minor = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      .multiprocessors = ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .warp_size = ask(CU_DEVICE_ATTRIBUTE_WARP_SIZE),
      .threads_per_block = ask(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
      .threads_per_multiprocessor = ask(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
      .blocks_per_multiprocessor = ask(CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR),
      .registers_per_multiprocessor = ask(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR),
      .shared_bytes_per_multiprocessor =
          ask(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .fp64 = ask(CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO) != 0,
      .unified_addressing = ask(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING) != 0,
      .managed_memory = ask(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY) != 0,
      // The driver has no attribute for these two; they follow from the architecture.
      .tensor_cores = major >= 7,
      .bf16 = major >= 8,
      .vmm_export = ask(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) != 0,
      .pins_shared_memory = true,
  };
  RETURN_IF_ERROR(status);
  return info;
}

bool SupportsRdma(const cuda::Driver& driver, CUdevice device) {
  const auto has = [&](CUdevice_attribute attribute) {
    int value = 0;
    return driver.DeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS && value != 0;
  };
  return has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) &&
         has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
}

class CudaDevice final : public Device {
 public:
  CudaDevice(DeviceInfo info, cuda::MemoryFeatures features, std::shared_ptr<CudaContext> context)
      : info_(std::move(info)),
        features_(features),
        context_(std::move(context)),
        kernels_(KernelModule::Load(context_, info_.compute_capability_major)) {}

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<std::uint64_t> FreeBytes() override {
    std::size_t free = 0;
    std::size_t total = 0;
    RETURN_IF_ERROR(context_->Call("reading free memory", [&](const cuda::Driver& driver) {
      return driver.MemGetInfo(&free, &total);
    }));
    return free;
  }

  absl::StatusOr<std::unique_ptr<Block>> Allocate(std::uint64_t size,
                                                  const Filler& /*fill*/) override {
    return CudaBlock::Create(context_, size, features_);
  }

  absl::StatusOr<std::unique_ptr<Block>> Import(UniqueFd descriptor, std::uint64_t size) override {
    return CudaBlock::Import(context_, std::move(descriptor), size);
  }

  absl::StatusOr<std::unique_ptr<Block>> Pin(std::unique_ptr<Block> block) override {
    return PinnedBlock::Create(context_, std::move(block));
  }

  bool Reach(Block& block) override {
    if (block.on_host()) return dynamic_cast<PinnedBlock*>(&block) != nullptr;
    return dynamic_cast<CudaBlock&>(block).GrantTo(context_->device());
  }

  bool IsPeer(const Device& other) const override {
    const auto* gpu = dynamic_cast<const CudaDevice*>(&other);
    if (gpu == nullptr || gpu == this) return gpu == this;
    int can_access = 0;
    context_->driver().DeviceCanAccessPeer(&can_access, context_->device(),
                                           gpu->context_->device());
    return can_access != 0;
  }

  absl::Status CanCopyStrided() const override { return kernels_->status(); }
  bool has_packing_kernels() const override { return kernels_->status().ok(); }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override {
    return MakeCudaStream(context_, kernels_);
  }

 private:
  const DeviceInfo info_;
  const cuda::MemoryFeatures features_;
  const std::shared_ptr<CudaContext> context_;
  const std::shared_ptr<const KernelModule> kernels_;
};

absl::StatusOr<std::shared_ptr<Device>> OpenCudaDevice(int ordinal,
                                                       std::shared_ptr<ErrorLatch> fault) {
  ASSIGN_OR_RETURN(const cuda::Driver* driver, cuda::Driver::Load());
  ASSIGN_OR_RETURN(const CUdevice device, DeviceAt(*driver, ordinal));
  ASSIGN_OR_RETURN(DeviceInfo info, Describe(*driver, device, ordinal));
  const cuda::MemoryFeatures features{.exportable = info.vmm_export,
                                      .rdma = SupportsRdma(*driver, device)};
  const auto granularity = cuda::PhysicalMemory::Granularity(*driver, device, features);
  RETURN_IF_ERROR(Annotate(granularity.status(), "virtual memory management is needed"));
  if (kBlockBytes % *granularity != 0) {
    return Error(Reason::kUnsupported, "its allocation granularity of {} bytes does not divide {}",
                 *granularity, kBlockBytes);
  }
  ASSIGN_OR_RETURN(auto context, CudaContext::Create(*driver, device, std::move(fault)));
  return std::make_shared<CudaDevice>(std::move(info), features, std::move(context));
}

}  // namespace

absl::StatusOr<std::vector<VisibleGpu>> ListCudaDevices() {
  ASSIGN_OR_RETURN(const cuda::Driver* driver, cuda::Driver::Load());
  int count = 0;
  RETURN_IF_ERROR(driver->Check(driver->DeviceGetCount(&count), "counting GPUs"));
  if (count == 0) return Error(Reason::kUnsupported, "the CUDA driver shows no GPU");
  std::vector<VisibleGpu> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    VisibleGpu& gpu =
        gpus.emplace_back(VisibleGpu{.id = CudaId(ordinal),
                                     .is_nvidia = true,
                                     .open = std::bind_front(OpenCudaDevice, ordinal)});
    if (const auto device = DeviceAt(*driver, ordinal); device.ok()) {
      gpu.uuid = driver->Uuid(*device).value_or("");
      gpu.exclusive = driver->IsExclusive(*device);
    }
  }
  return gpus;
}

}  // namespace gpumemd::server
