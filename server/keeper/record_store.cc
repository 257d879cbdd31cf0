#include "server/keeper/record_store.h"

#include <fcntl.h>

#include <algorithm>

#include "common/status.h"
#include "server/keeper/protocol.h"

namespace gpumemd::keeper {
namespace {

bool IsLocked(const UniqueFd& file) {
  struct flock lock{.l_type = F_WRLCK};
  return ::fcntl(file.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

}  // namespace

std::size_t RecordStore::CountBundles() const {
  return std::ranges::count_if(
      records_, [](const auto& record) { return !record.first.starts_with(kMappingsPrefix); });
}

bool RecordStore::IsEmpty() const {
  return std::ranges::all_of(records_, [](const auto& record) {
    return record.first.starts_with(kMappingsPrefix) && !IsLocked(record.second.back());
  });
}

RecordStore::Reply RecordStore::Handle(absl::StatusOr<Packet> request) {
  absl::StatusOr<Reply> reply = request.ok() ? Run(*std::move(request)) : request.status();
  if (reply.ok()) return *std::move(reply);
  DropUncommitted();
  return {ErrorPacket(FromAbseil(reply.status()))};
}

absl::StatusOr<RecordStore::Reply> RecordStore::Run(Packet request) {
  const auto [verb, rest] = SplitWord(request.text);
  if (verb == "add") {
    std::ranges::move(request.descriptors, std::back_inserter(uncommitted_));
  } else if (verb == "put" && !rest.empty() && !uncommitted_.empty()) {
    records_[std::string(rest)] = std::exchange(uncommitted_, {});
  } else if (verb == "commit") {
    RETURN_IF_ERROR(Commit(rest));
  } else if (verb == "capacity") {
    return Reply{fmt::format("ok {}", capacity_)};
  } else if (verb == "remove") {
    records_.erase(std::string(rest));
  } else if (verb == "next") {
    const auto next = records_.upper_bound(rest);
    if (next != records_.end()) {
      return Reply{fmt::format("ok {} {}", next->second.size(), next->first)};
    }
  } else if (verb == "get") {
    return Get(rest);
  } else {
    return Error(Reason::kInvalidArgument, "the keeper cannot do {}", Quote(request.text));
  }
  return Reply();
}

absl::Status RecordStore::Commit(std::string_view arguments) {
  const auto [count, key] = SplitWord(arguments);
  if (key.empty() || uncommitted_.empty() || ParseNumber(count) != uncommitted_.size()) {
    records_.erase(std::string(key));
    return Error(Reason::kIncompleteUpload, "descriptors are missing");
  }
  records_[std::string(key)] = std::exchange(uncommitted_, {});
  return absl::OkStatus();
}

absl::StatusOr<RecordStore::Reply> RecordStore::Get(std::string_view arguments) const {
  const auto [number, key] = SplitWord(arguments);
  const std::size_t index = ParseNumber(number).value_or(SIZE_MAX);
  const auto record = records_.find(key);
  if (record == records_.end() || index >= record->second.size()) {
    return Error(Reason::kOutOfRange, "the keeper has no descriptor {}", Quote(arguments));
  }
  const auto rest = std::span(record->second).subspan(index);
  return Reply{.descriptors = rest.first(std::min(rest.size(), kDescriptorsPerPacket))};
}

}  // namespace gpumemd::keeper
