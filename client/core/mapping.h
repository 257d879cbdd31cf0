#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "client/core/placement.h"
#include "client/core/reservation.h"
#include "client/core/session.h"

namespace gpumemd::core {

// Tensors in this process's address space. Their addresses stay the same when the memory is
// unmapped or replaced. It outlives its session. Destroying it unmaps, except in a forked child.
// Thread-safe.
class Mapping {
 public:
  struct Location {
    // The element with all indices zero. Null for an empty tensor, which has no device either.
    std::byte* data = nullptr;
    // As the daemon names it.
    const char* device = "";
    std::optional<int> cuda_device;
  };

  // Maps each block once, however many of the tensors lie in it.
  static StatusOr<std::shared_ptr<Mapping>> Create(Session& session,
                                                   std::span<const TensorRef> tensors,
                                                   bool writable, const Exporter& exporter,
                                                   const StopCheck& check_stop = {});
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  // Where the tensor lies that had this index at Create.
  Location Locate(std::size_t index) const;
  bool mapped() const { return mapped_; }

  // Waits for this process's kernels, and lets go of the memory. Repeating it is harmless.
  Status Unmap();
  // Puts the tensors of the same names at the same addresses, read-only. Nothing has changed after
  // a failure, unless the driver refused to map what it had imported: then nothing is mapped.
  Status Remap(Session& session, std::span<const TensorRef> tensors, const Exporter& exporter,
               const StopCheck& check_stop = {});

 private:
  struct Import;
  using Imports = std::vector<Import>;

  Mapping();

  Status ExpectOwnProcess() const;
  // Imports the tickets' blocks, and then puts them in place of what is there.
  Status Replace(Imports imports, bool writable, const StopCheck& check_stop);

  // These three are called with mutex_ held.
  Status RedeemAndInstall(Imports& imports, bool writable, const StopCheck& check_stop);
  Status WaitUntilUnused() const;
  void Clear();

  const pid_t process_;
  // These never change after Create. There is a reservation for each block.
  std::vector<PlacedTensor> tensors_;
  std::vector<ExportedBlock> blocks_;
  std::vector<std::unique_ptr<Reservation>> reservations_;

  std::mutex mutex_;  // Guards what follows, and what is at the addresses.
  Imports imports_;
  std::atomic<bool> mapped_ = false;
};

}  // namespace gpumemd::core
