#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/chunk.h"
#include "gpumemd/mapping.h"

namespace gpumemd::internal {

class Connection;
class DescriptorClient;
class Export;
class Lease;
class Reference;
class Reservation;

// Maps a connection's buffers, and remembers what ordering and transfers need to know of them.
// Thread-safe.
class Mapper {
 public:
  // Where some of this process's memory lies in a buffer.
  struct Place {
    std::shared_ptr<Reference> buffer;
    std::uint64_t offset;
  };

  explicit Mapper(Connection& connection) : connection_(connection) {}

  // Fails, saying why, unless descriptors can pass.
  absl::StatusOr<std::shared_ptr<DescriptorClient>> Descriptors();
  // Has the daemon hold the handles' memory ready. The exports' ranges, joined, are the handles'.
  // `wanted_offsets` is as in ExportRequest.
  absl::StatusOr<std::vector<std::shared_ptr<Export>>> Ask(
      const std::vector<std::string>& handles, bool writable,
      const std::map<std::size_t, std::uint64_t>& wanted_offsets = {});
  absl::Status Redeem(Export& offered, std::span<const std::shared_ptr<Reservation>> places);
  // Both steps, at new addresses.
  absl::StatusOr<std::vector<Mapping>> Map(const std::vector<std::string>& handles, bool writable);
  // Waits for this process's kernels on each GPU whose memory was ever mapped.
  absl::Status FinishKernels();

  // Notes that `mapping` shows the pinned `buffer`.
  void AddPinned(const Mapping& mapping, const std::shared_ptr<Reference>& buffer);
  // The pinned buffer that holds all of `bytes`, if there is one.
  std::optional<Place> FindPinned(Bytes bytes);

 private:
  struct Pinned {
    std::uint64_t size;
    std::weak_ptr<const void> mapping;
    std::weak_ptr<Reference> buffer;
  };

  Connection& connection_;

  std::mutex mutex_;  // Guards what follows.
  std::shared_ptr<DescriptorClient> descriptors_;
  const Lease* descriptors_lease_ = nullptr;  // The one that was current when they connected.
  std::set<int> cuda_devices_;
  std::map<const std::byte*, Pinned> pinned_;  // By address. Some may have expired.
};

}  // namespace gpumemd::internal
