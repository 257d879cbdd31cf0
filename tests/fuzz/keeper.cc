// The keeper holds what a map would, and closes every descriptor that it lets go of.
//
// Each line is a request, after a byte that says how many descriptors come with it.

#include <fcntl.h>
#include <sys/eventfd.h>

#include <charconv>
#include <set>

#include "common/status.h"
#include "server/keeper/record_store.h"
#include "tests/fuzz/fuzz.h"

namespace gpumemd::keeper {
namespace {

using Numbers = std::vector<int>;

struct Model {
  // Whether a request is to succeed. Those that only read are checked afterwards.
  bool Apply(std::string_view request, const Numbers& descriptors) {
    const auto [verb, key] = SplitWord(request);
    if (verb == "add") {
      set_aside.insert(set_aside.end(), descriptors.begin(), descriptors.end());
    } else if (verb == "put" && !key.empty() && !set_aside.empty()) {
      records[std::string(key)] = std::exchange(set_aside, {});
    } else if (verb == "commit") {
      return Commit(key);
    } else if (verb == "remove") {
      records.erase(std::string(key));
    } else {
      return verb == "next" || verb == "capacity";
    }
    return true;
  }

  bool Commit(std::string_view arguments) {
    const auto [number, key] = SplitWord(arguments);
    std::size_t count = 0;
    std::from_chars(number.data(), number.data() + number.size(), count);
    records.erase(std::string(key));
    return count == set_aside.size() && Apply(fmt::format("put {}", key), {});
  }

  std::set<int> Held() const {
    std::set<int> held(set_aside.begin(), set_aside.end());
    for (const auto& [key, numbers] : records) held.insert(numbers.begin(), numbers.end());
    return held;
  }

  std::map<std::string, Numbers> records;
  Numbers set_aside;
};

// Reads the whole store as a starting daemon does.
void RequireSame(RecordStore& store, const Model& model) {
  std::string previous;
  for (const auto& [key, numbers] : model.records) {
    Require(store.Handle(Packet{"next " + previous}).text ==
            fmt::format("ok {} {}", numbers.size(), key));
    Numbers found;
    while (found.size() < numbers.size()) {
      const auto reply = store.Handle(Packet{fmt::format("get {} {}", found.size(), key)});
      Require(!reply.descriptors.empty() && reply.descriptors.size() <= kDescriptorsPerPacket);
      for (const UniqueFd& descriptor : reply.descriptors) found.push_back(descriptor.get());
    }
    Require(found == numbers);
    previous = key;
  }
  Require(store.Handle(Packet{"next " + previous}).text == "ok");
}

void Fuzz(std::string_view input) {
  RecordStore store(/*capacity=*/4096);
  Model model;
  std::set<int> made;
  while (!input.empty() && made.size() < 512) {
    const std::size_t kind = TakeBelow(input, 8);
    const std::string_view text = TakeLine(input);
    Packet packet{std::string(text)};
    Numbers numbers(kind == 6 ? kDescriptorsPerPacket : kind);
    for (int& number : numbers) {
      number = packet.descriptors.emplace_back(::eventfd(0, 0)).get();
      made.insert(number);
    }
    const bool lost = kind == 7;
    absl::StatusOr<Packet> request = std::move(packet);
    if (lost) request = Error(Reason::kSystemError, "descriptors were lost");

    const RecordStore::Reply reply = store.Handle(std::move(request));
    const bool succeeded = ErrorIn({reply.text}).ok();
    if (lost || SplitWord(text).first != "get") {
      Require(succeeded == (!lost && model.Apply(text, numbers)) && reply.descriptors.empty());
    }
    if (!succeeded) model.set_aside.clear();
    const std::set<int> held = model.Held();
    for (const UniqueFd& given : reply.descriptors) Require(held.contains(given.get()));
    for (const int number : made) Require((::fcntl(number, F_GETFD) >= 0) == held.contains(number));
    made = held;
  }
  RequireSame(store, model);
}

}  // namespace
}  // namespace gpumemd::keeper

FUZZ_TARGET(gpumemd::keeper::Fuzz)
