#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "client/core/export.h"

namespace gpumemd::core {

// An address range in this process for one of the daemon's blocks. Memory is mapped in two steps,
// so that a failure leaves the old memory in place: Import, which may well fail, and then Install.
// No kernel may use the addresses while they change. Not thread-safe.
class Reservation {
 public:
  static StatusOr<std::unique_ptr<Reservation>> For(const ExportedBlock& block);
  Reservation() = default;
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  virtual ~Reservation() = default;

  virtual std::byte* data() const = 0;
  // None for host memory.
  virtual std::optional<int> cuda_device() const = 0;

  // The descriptor may be closed afterwards.
  virtual Status Import(int descriptor, bool writable) = 0;
  // Puts what was imported at the addresses.
  virtual Status Install() = 0;
  // Lets go of what was imported and not installed, if anything.
  virtual void Discard() = 0;
  // Lets go of what was installed, if anything, and keeps the addresses.
  virtual void Unmap() = 0;
};

}  // namespace gpumemd::core
