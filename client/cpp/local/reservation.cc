#include "client/cpp/local/reservation.h"

#include <sys/mman.h>

#include "client/cpp/local/gpu.h"
#include "common/status.h"

namespace gpumemd::internal {
namespace {

// Addresses that fault when touched, and cost no memory.
constexpr int kPlaceholder = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

class HostReservation final : public Reservation {
 public:
  HostReservation(void* data, std::uint64_t size) : data_(data), size_(size) {}
  ~HostReservation() override { ::munmap(data_, size_); }

  std::byte* data() const override { return static_cast<std::byte*>(data_); }
  std::optional<int> cuda_device() const override { return std::nullopt; }

  absl::Status Map(int descriptor, bool writable) override {
    const int protection = PROT_READ | (writable ? PROT_WRITE : 0);
    if (::mmap(data_, size_, protection, MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED) {
      return SystemError("cannot map host memory");
    }
    return absl::OkStatus();
  }

  void Unmap() override {
    if (::mmap(data_, size_, PROT_NONE, kPlaceholder | MAP_FIXED, -1, 0) != MAP_FAILED) return;
    // The process has too many mappings. At least the memory is no longer touched.
    ::mprotect(data_, size_, PROT_NONE);
  }

 private:
  void* const data_;
  const std::uint64_t size_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Reservation>> Reservation::For(const v1::ExportedBlock& block) {
  if (!block.device().starts_with("cpu")) return ReserveOnGpu(block);
  void* data = ::mmap(nullptr, block.size_bytes(), PROT_NONE, kPlaceholder, -1, 0);
  if (data == MAP_FAILED) return SystemError("cannot reserve addresses for host memory");
  return std::make_unique<HostReservation>(data, block.size_bytes());
}

}  // namespace gpumemd::internal
