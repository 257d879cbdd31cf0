#include "server/keeper/shelf.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>

#include "common/status.h"
#include "server/keeper/protocol.h"

namespace gpumemd::keeper {
namespace {

std::size_t NumberIn(std::string_view text) {
  std::size_t number = SIZE_MAX;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

bool IsLocked(const UniqueFd& file) {
  struct flock lock{.l_type = F_WRLCK};
  return ::fcntl(file.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

}  // namespace

std::size_t Shelf::CountBundles() const {
  return std::ranges::count_if(
      records_, [](const auto& record) { return !record.first.starts_with(kMappingsPrefix); });
}

bool Shelf::IsEmpty() const {
  return std::ranges::all_of(records_, [](const auto& record) {
    return record.first.starts_with(kMappingsPrefix) && !IsLocked(record.second.back());
  });
}

Shelf::Reply Shelf::Handle(absl::StatusOr<Packet> request) {
  absl::StatusOr<Reply> reply = request.ok() ? Run(*std::move(request)) : Full();
  if (reply.ok()) return *std::move(reply);
  DropUncommitted();
  return {ErrorPacket(reply.status())};
}

absl::StatusOr<Shelf::Reply> Shelf::Run(Packet request) {
  const auto [verb, rest] = SplitWord(request.text);
  if (verb == "add") {
    std::ranges::move(request.descriptors, std::back_inserter(uncommitted_));
  } else if (verb == "put" && !rest.empty() && !uncommitted_.empty()) {
    RETURN_IF_ERROR(Put(rest));
  } else if (verb == "commit") {
    RETURN_IF_ERROR(Commit(rest));
  } else if (verb == "capacity") {
    return Reply{fmt::format("ok {}", capacity_)};
  } else if (verb == "remove") {
    Remove(rest);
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

absl::Status Shelf::Put(std::string_view key) {
  const auto old = records_.find(key);
  const std::size_t old_size = old == records_.end() ? 0 : old->second.size();
  const std::size_t size = uncommitted_.size();
  // A record is replaced by holding both for a moment, so room for the largest stays free.
  const std::size_t largest = std::max(size, record_sizes_.empty() ? 0 : *record_sizes_.rbegin());
  if (size > old_size && held_ - old_size + size + largest > capacity_) return Full();

  Remove(key);
  held_ += size;
  record_sizes_.insert(size);
  records_.emplace(key, std::exchange(uncommitted_, {}));
  return absl::OkStatus();
}

absl::Status Shelf::Commit(std::string_view arguments) {
  const auto [count, key] = SplitWord(arguments);
  const bool whole =
      !key.empty() && !uncommitted_.empty() && NumberIn(count) == uncommitted_.size();
  absl::Status status =
      whole ? Put(key) : Error(Reason::kIncompleteUpload, "descriptors are missing");
  if (!status.ok()) Remove(key);
  return status;
}

void Shelf::Remove(std::string_view key) {
  const auto record = records_.find(key);
  if (record == records_.end()) return;
  held_ -= record->second.size();
  record_sizes_.erase(record_sizes_.find(record->second.size()));
  records_.erase(record);
}

absl::Status Shelf::Full() const {
  return Error(Reason::kLimitExceeded,
               "it holds {} descriptors and has room for {}; raise its limit on open files "
               "(ulimit -n)",
               held_, capacity_);
}

absl::StatusOr<Shelf::Reply> Shelf::Get(std::string_view arguments) const {
  const auto [number, key] = SplitWord(arguments);
  const std::size_t index = NumberIn(number);
  const auto record = records_.find(key);
  if (record == records_.end() || index >= record->second.size()) {
    return Error(Reason::kOutOfRange, "the keeper has no descriptor {}", Quote(arguments));
  }
  const auto rest = std::span(record->second).subspan(index);
  return Reply{.descriptors = rest.first(std::min(rest.size(), kDescriptorsPerPacket))};
}

}  // namespace gpumemd::keeper
