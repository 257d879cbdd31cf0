#include "server/device/cuda/stream.h"

#include <chrono>

#include "common/status.h"
#include "server/device/cuda/block.h"

namespace gpumemd::server {
namespace {

using cuda::Driver;

// Callers free memory once they learn of a failure, so the stream must be idle by then.
absl::Status DrainIfFailed(CudaContext& context, CUstream stream, absl::Status status) {
  if (!status.ok()) {
    const auto drain = [stream](const Driver& driver) { return driver.StreamSynchronize(stream); };
    context.Call("draining a stream", drain).IgnoreError();
  }
  return status;
}

class CudaEvent final : public Event {
 public:
  CudaEvent(std::shared_ptr<CudaContext> context, CUstream stream, CUevent event)
      : context_(std::move(context)), stream_(stream), event_(event) {}
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override { context_->Return(event_); }

  absl::Status Record() {
    // For this long only the flag is read. Beside longer work, the time of a query does not matter.
    constexpr std::chrono::microseconds kTimeForFlag(50);
    return context_->Call("recording an event", [&](const Driver& driver) {
      if (CompletionFlags* flags = context_->flags()) flag_ = flags->Queue(stream_);
      if (flag_) query_from_ = Clock::now() + kTimeForFlag;
      return driver.EventRecord(event_, stream_);
    });
  }

  absl::StatusOr<bool> Done() override {
    if (flag_ && flag_->raised()) return true;
    if (Clock::now() < query_from_) return false;
    bool done = false;
    const absl::Status status = context_->Call("queued work", [&](const Driver& driver) {
      const CUresult result = driver.EventQuery(event_);
      done = result == CUDA_SUCCESS;
      return result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result;
    });
    RETURN_IF_ERROR(DrainIfFailed(*context_, stream_, status));
    return done;
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::shared_ptr<CudaContext> context_;
  CUstream stream_;  // Valid as long as the context, though perhaps in other hands.
  CUevent event_;
  std::optional<CompletionFlags::Flag> flag_;
  Clock::time_point query_from_;
};

class CudaStream final : public Stream {
 public:
  CudaStream(std::shared_ptr<CudaContext> context, std::shared_ptr<const KernelModule> kernels,
             CUstream stream)
      : context_(std::move(context)), kernels_(std::move(kernels)), stream_(stream) {}
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;
  ~CudaStream() override { context_->Return(stream_); }

  absl::Status Memset(BlockAddress address, std::uint64_t size, std::uint32_t value,
                      int width) override {
    return context_->Call("memset", [&](const Driver& driver) {
      const CUdeviceptr to = DevicePointer(address);
      if (width == 4) return driver.MemsetD32Async(to, value, size / 4, stream_);
      if (width == 2) return driver.MemsetD16Async(to, value, size / 2, stream_);
      return driver.MemsetD8Async(to, value, size, stream_);
    });
  }

  // The driver gives a small upload to the compute engine, where beside a busy process it waits for
  // a time slice of over 2 ms. The same upload as a 2D copy of two rows goes to a copy engine.
  absl::Status Copy(BlockAddress to, BlockAddress from, std::uint64_t size) override {
    constexpr std::uint64_t kSmallestForCopyEngine = 32 * kKiB;
    const bool is_upload = from.block->on_host() && !to.block->on_host();
    if (!is_upload || size < 2 || size >= kSmallestForCopyEngine) {
      return context_->Call("copy", [&](const Driver& driver) {
        return driver.MemcpyAsync(DevicePointer(to), DevicePointer(from), size, stream_);
      });
    }
    RETURN_IF_ERROR(UploadTwoRows(to, from, size / 2));
    return size % 2 == 0 ? absl::OkStatus()
                         : DrainIfFailed(*context_, stream_,
                                         UploadTwoRows(to + (size - 2), from + (size - 2), 1));
  }

  absl::Status CopyStrided(const StridedCopy& copy) override {
    return DrainIfFailed(*context_, stream_,
                         copy.contiguous() ? Copy(copy.to(), copy.from(), copy.bytes())
                                           : kernels_->Launch(copy, stream_));
  }

  absl::Status RunPacking(const packing::Call<BlockAddress>& call) override {
    return kernels_->Launch(call, stream_);
  }

  absl::StatusOr<std::shared_ptr<Event>> Record() override {
    auto event = TryRecord();
    RETURN_IF_ERROR(DrainIfFailed(*context_, stream_, event.status()));
    return event;
  }

 private:
  absl::Status UploadTwoRows(BlockAddress to, BlockAddress from, std::uint64_t width) {
    const CUDA_MEMCPY2D rows{.srcMemoryType = CU_MEMORYTYPE_HOST,
                             .srcHost = from.host(),
                             .srcPitch = width,
                             .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                             .dstDevice = DevicePointer(to),
                             .dstPitch = width,
                             .WidthInBytes = width,
                             .Height = 2};
    return context_->Call(
        "copy", [&](const Driver& driver) { return driver.Memcpy2DAsync(&rows, stream_); });
  }

  absl::StatusOr<std::shared_ptr<Event>> TryRecord() {
    ASSIGN_OR_RETURN(CUevent handle, context_->TakeEvent());
    auto event = std::make_shared<CudaEvent>(context_, stream_, handle);
    RETURN_IF_ERROR(event->Record());
    return event;
  }

  std::shared_ptr<CudaContext> context_;
  std::shared_ptr<const KernelModule> kernels_;
  CUstream stream_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Stream>> MakeCudaStream(
    std::shared_ptr<CudaContext> context, std::shared_ptr<const KernelModule> kernels) {
  ASSIGN_OR_RETURN(CUstream stream, context->TakeStream());
  return std::make_unique<CudaStream>(std::move(context), std::move(kernels), stream);
}

}  // namespace gpumemd::server
