#include "server/device/cpu/host_memory_limiter.h"

#include <algorithm>

#include "common/status.h"

namespace gpumemd::server {

absl::Status HostMemoryLimiter::Commit(
    std::uint64_t size,
    absl::FunctionRef<absl::Status(std::uint64_t offset, std::uint64_t length)> commit,
    std::uint64_t threads) {
  std::unique_lock lock(mutex_);
  for (std::uint64_t done = 0; done < size;) {
    const std::uint64_t rest = size - done;
    if (!HasRoomFor(rest)) {
      const std::uint64_t free = done + UnreservedBytes();
      return Error(Reason::kOutOfMemory,
                   "{} is out of memory: requested {} bytes ({}), available {} ({})",
                   available_.scope, size, FormatSize(size), free, FormatSize(free));
    }
    // The lock is held between two steps, so no other call sees the reservation lapse.
    const std::uint64_t step = std::min(rest, threads * kStepBytes);
    reserved_bytes_ += rest;
    lock.unlock();
    const absl::Status status = commit(done, step);
    lock.lock();
    reserved_bytes_ -= rest;
    RETURN_IF_ERROR(status);
    available_.bytes -= std::min(available_.bytes, step);
    done += step;
  }
  return absl::OkStatus();
}

std::uint64_t HostMemoryLimiter::AvailableBytes() {
  const std::lock_guard lock(mutex_);
  if (Clock::now() >= expiry_) Refresh();
  return UnreservedBytes();
}

void HostMemoryLimiter::Refresh() {
  available_ = read_();
  expiry_ = Clock::now() + max_age_;
}

std::uint64_t HostMemoryLimiter::UnreservedBytes() const {
  // The kernel's own records of the pages take memory too: about 1/256 with one mapping.
  const std::uint64_t usable = available_.bytes - available_.bytes / 128;
  return usable - std::min(usable, kHeadroomBytes + reserved_bytes_);
}

bool HostMemoryLimiter::HasRoomFor(std::uint64_t size) {
  // Only a new reading refuses.
  if (Clock::now() >= expiry_ || size > UnreservedBytes()) Refresh();
  return size <= UnreservedBytes();
}

}  // namespace gpumemd::server
