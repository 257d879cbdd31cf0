#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "gpumemd/v1/memory.pb.h"

namespace gpumemd::internal {

// Addresses in this process for one of the daemon's blocks, or for one like it. Not thread-safe.
class Reservation {
 public:
  static absl::StatusOr<std::unique_ptr<Reservation>> For(const v1::ExportedBlock& block);
  Reservation() = default;
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  virtual ~Reservation() = default;

  virtual std::byte* data() const = 0;
  // None for host memory.
  virtual std::optional<int> cuda_device() const = 0;

  // Nothing may be mapped yet. The descriptor may be closed afterwards.
  virtual absl::Status Map(int descriptor, bool writable) = 0;
  // Keeps the addresses. Harmless if nothing is mapped.
  virtual void Unmap() = 0;
};

}  // namespace gpumemd::internal
