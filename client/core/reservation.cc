#include "client/core/reservation.h"

#include <sys/mman.h>

#include "client/core/gpu.h"
#include "common/base/status.h"

namespace gpumemd::core {
namespace {

// Addresses that fault when touched, and cost no memory.
constexpr int kPlaceholder = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

class HostReservation final : public Reservation {
 public:
  HostReservation(void* data, std::uint64_t size) : data_(data), size_(size) {}
  ~HostReservation() override {
    Discard();
    ::munmap(data_, size_);
  }

  std::byte* data() const override { return static_cast<std::byte*>(data_); }
  std::optional<int> cuda_device() const override { return std::nullopt; }

  Status Import(int descriptor, bool writable) override {
    Discard();
    const int protection = PROT_READ | (writable ? PROT_WRITE : 0);
    imported_ = ::mmap(nullptr, size_, protection, MAP_SHARED, descriptor, 0);
    return imported_ == MAP_FAILED ? SystemError("cannot map host memory") : OkStatus();
  }

  Status Install() override {
    if (::mremap(imported_, size_, size_, MREMAP_MAYMOVE | MREMAP_FIXED, data_) == MAP_FAILED) {
      return SystemError("cannot map host memory");
    }
    imported_ = MAP_FAILED;
    return OkStatus();
  }

  void Discard() override {
    if (imported_ != MAP_FAILED) ::munmap(std::exchange(imported_, MAP_FAILED), size_);
  }

  void Unmap() override {
    if (::mmap(data_, size_, PROT_NONE, kPlaceholder | MAP_FIXED, -1, 0) != MAP_FAILED) return;
    // The process has too many mappings. At least the memory is no longer touched.
    ::mprotect(data_, size_, PROT_NONE);
  }

 private:
  void* const data_;
  const std::uint64_t size_;
  void* imported_ = MAP_FAILED;
};

}  // namespace

StatusOr<std::unique_ptr<Reservation>> Reservation::For(const ExportedBlock& block) {
  RETURN_IF_ERROR(ExpectMappable(block.device));
  if (!block.on_host()) return ReserveOnGpu(block);
  void* data = ::mmap(nullptr, block.size_bytes, PROT_NONE, kPlaceholder, -1, 0);
  if (data == MAP_FAILED) return SystemError("cannot reserve addresses for host memory");
  return std::make_unique<HostReservation>(data, block.size_bytes);
}

}  // namespace gpumemd::core
