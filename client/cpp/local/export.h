#pragma once

#include <memory>
#include <set>
#include <span>
#include <vector>

#include "client/cpp/local/descriptor_client.h"
#include "client/cpp/local/reservation.h"

namespace gpumemd::internal {

using Reservations = std::vector<std::shared_ptr<Reservation>>;

// One ticket of the daemon's, and its blocks once they are mapped. Destroying it waits for this
// process's kernels, unmaps, and lets go of the memory. Not thread-safe.
class Export {
 public:
  static std::shared_ptr<Export> Adopt(std::shared_ptr<DescriptorClient> descriptors,
                                       v1::ExportResponse response, bool writable);
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;
  ~Export();

  const v1::ExportResponse& response() const { return response_; }
  const std::set<int>& cuda_devices() const { return cuda_devices_; }

  // New addresses for each block.
  absl::StatusOr<Reservations> Reserve() const;
  // Maps each block at its entry of `places`. At most once.
  absl::Status Map(std::span<const std::shared_ptr<Reservation>> places);
  // In place of Map: counts as a mapping in the daemon, and maps nothing.
  absl::Status Hold();

 private:
  Export(std::shared_ptr<DescriptorClient> descriptors, v1::ExportResponse response, bool writable)
      : descriptors_(std::move(descriptors)), response_(std::move(response)), writable_(writable) {}

  const std::shared_ptr<DescriptorClient> descriptors_;
  const v1::ExportResponse response_;
  const bool writable_;
  Reservations places_;
  std::set<int> cuda_devices_;
};

}  // namespace gpumemd::internal
