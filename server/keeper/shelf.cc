#include "server/keeper/shelf.h"

#include <algorithm>
#include <charconv>

#include "common/status.h"

namespace gpumemd::keeper {

Shelf::Reply Shelf::Handle(absl::StatusOr<Packet> request) {
  absl::StatusOr<Reply> reply = request.ok() ? Run(*std::move(request)) : request.status();
  if (reply.ok()) return *std::move(reply);
  DropUncommitted();
  return {ErrorPacket(reply.status())};
}

absl::StatusOr<Shelf::Reply> Shelf::Run(Packet request) {
  const auto [verb, rest] = SplitWord(request.text);
  if (verb == "add") {
    std::ranges::move(request.descriptors, std::back_inserter(uncommitted_));
  } else if (verb == "put" && !rest.empty() && !uncommitted_.empty()) {
    records_[std::string(rest)] = std::exchange(uncommitted_, {});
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

absl::StatusOr<Shelf::Reply> Shelf::Get(std::string_view arguments) const {
  const auto [number, key] = SplitWord(arguments);
  std::size_t index = SIZE_MAX;
  std::from_chars(number.data(), number.data() + number.size(), index);
  const auto record = records_.find(key);
  if (record == records_.end() || index >= record->second.size()) {
    return Error(Reason::kOutOfRange, "the keeper has no descriptor {}", Quote(arguments));
  }
  const auto rest = std::span(record->second).subspan(index);
  return Reply{.descriptors = rest.first(std::min(rest.size(), kDescriptorsPerPacket))};
}

}  // namespace gpumemd::keeper
