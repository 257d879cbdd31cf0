#include "server/device/cpu/cpu_device.h"

#include <algorithm>
#include <cstring>

#include "common/base/host.h"
#include "common/status.h"
#include "server/device/cpu/host_block.h"
#include "server/device/cpu/strided.h"

namespace gpumemd::server {
namespace {

// More would add little to the memory bandwidth, and take processors from other calls.
constexpr std::uint32_t kMaxCopyThreads = 8;

class PastEvent final : public Event {
 public:
  absl::StatusOr<bool> Done() override { return true; }
};

class CpuStream final : public Stream {
 public:
  explicit CpuStream(unsigned threads) : threads_(threads) {}

  absl::Status Memset(BlockAddress to, std::uint64_t size, std::uint32_t value,
                      int width) override {
    std::byte* data = to.host();
    if (width == 1) {
      std::memset(data, static_cast<int>(value), size);
      return absl::OkStatus();
    }
    // Doubles the filled prefix until it is the size of a cache, then repeats it.
    std::uint64_t filled = std::min<std::uint64_t>(size, width);
    std::memcpy(data, &value, filled);
    while (filled < size) {
      const std::uint64_t step = std::min({filled, size - filled, 16 * kKiB});
      std::memcpy(data + filled, data, step);
      filled += step;
    }
    return absl::OkStatus();
  }

  absl::Status Copy(BlockAddress to, BlockAddress from, std::uint64_t size) override {
    std::memmove(to.host(), from.host(), size);
    return absl::OkStatus();
  }

  absl::Status CopyStrided(const StridedCopy& copy) override {
    CopyOnCpu(copy, threads_);
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<Event>> Record() override { return past_; }

 private:
  const unsigned threads_;
  std::shared_ptr<Event> past_ = std::make_shared<PastEvent>();
};

class CpuDevice final : public Device {
 public:
  CpuDevice(DeviceInfo info, std::shared_ptr<HostMemoryLimiter> limiter)
      : info_(std::move(info)), limiter_(std::move(limiter)) {}

  const DeviceInfo& info() const override { return info_; }
  // The whole host's. The daemon's pools know how much of their share of it is left.
  absl::StatusOr<std::uint64_t> FreeBytes() override { return limiter_->AvailableBytes(); }

  absl::StatusOr<std::unique_ptr<Block>> Allocate(std::uint64_t size, const Filler& fill) override {
    return HostBlock::Create(size, *limiter_, fill);
  }
  absl::StatusOr<std::unique_ptr<Block>> Import(UniqueFd descriptor, std::uint64_t size) override {
    return HostBlock::Import(std::move(descriptor), size);
  }
  absl::StatusOr<std::unique_ptr<Block>> Pin(std::unique_ptr<Block> block) override {
    return block;
  }
  bool Reach(Block& block) override { return block.on_host(); }
  bool IsPeer(const Device& other) const override { return other.is_cpu(); }
  absl::Status CanCopyStrided() const override { return absl::OkStatus(); }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override {
    return std::make_unique<CpuStream>(std::min(info_.multiprocessors, kMaxCopyThreads));
  }

 private:
  const DeviceInfo info_;
  const std::shared_ptr<HostMemoryLimiter> limiter_;
};

}  // namespace

std::shared_ptr<Device> MakeCpuDevice(int index, std::uint64_t capacity,
                                      std::shared_ptr<HostMemoryLimiter> limiter) {
  DeviceInfo info{
      .id = fmt::format("cpu:{}", index),
      .name = "Host memory",
      .uuid = fmt::format("CPU-00000000-0000-0000-0000-{:012x}", index),
      .total_bytes = capacity,
      .multiprocessors = AvailableCpus(),
      .fp64 = true,
      .unified_addressing = true,
  };
  return std::make_shared<CpuDevice>(std::move(info), std::move(limiter));
}

}  // namespace gpumemd::server
