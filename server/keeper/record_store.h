#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/descriptor_socket.h"
#include "common/status.h"

namespace gpumemd::keeper {

// The keeper's records, and the requests of protocol.h that follow the greeting. Not thread-safe.
class RecordStore {
 public:
  struct Reply {
    std::string text = "ok";
    std::span<const UniqueFd> descriptors = {};  // Valid until the next request.
  };

  // `capacity` is the most descriptors that the process has room for.
  explicit RecordStore(std::size_t capacity) : capacity_(capacity) {}

  // `request` is an error if its descriptors were lost on the way.
  Reply Handle(absl::StatusOr<Packet> request);
  // For when the daemon has gone.
  void DropUncommitted() { uncommitted_.clear(); }
  std::size_t CountBundles() const;

  // Whether a later daemon would find neither a bundle nor a live mapping.
  bool IsEmpty() const;

 private:
  absl::StatusOr<Reply> Run(Packet request);
  absl::StatusOr<Reply> Get(std::string_view arguments) const;
  absl::Status Commit(std::string_view arguments);

  const std::size_t capacity_;
  std::map<std::string, std::vector<UniqueFd>, std::less<>> records_;
  std::vector<UniqueFd> uncommitted_;
};

}  // namespace gpumemd::keeper
