#include "server/transport/socket/transfer_requests.h"

#include <poll.h>

#include "common/base/descriptor_socket.h"
#include "server/operations/copies.h"

namespace gpumemd::server {
namespace {

// A request's first line is its command, and the others are its metadata.
class PacketContext final : public CallContext {
 public:
  PacketContext(int socket, std::string_view request)
      : socket_(socket), lines_(Split(request, '\n')) {}

  std::string_view command() const { return lines_.front(); }

  std::optional<std::string_view> Metadata(std::string_view key) const override {
    for (const std::string_view line : std::span(lines_).subspan(1)) {
      const auto [name, value] = SplitWord(line);
      if (name.ends_with(':') && name.substr(0, name.size() - 1) == key) return value;
    }
    return std::nullopt;
  }
  std::string Peer() const override { return "unix"; }
  bool IsCancelled() const override {
    pollfd hangup{.fd = socket_, .events = POLLRDHUP};
    return ::poll(&hangup, 1, 0) == 1;
  }

 private:
  const int socket_;
  const std::vector<std::string_view> lines_;
};

struct CopyCommand {
  std::string_view to;
  std::uint64_t to_offset;
  Extent from;
  std::string_view stream;
  std::optional<WholeWrite> part_of;
};

absl::StatusOr<CopyCommand> ParseCopy(std::string_view command) {
  const std::vector<std::string_view> words = Split(command, ' ');
  bool valid = words.size() == 7 || words.size() == 10;
  const auto number = [&](std::size_t index) {
    const std::optional<std::uint64_t> parsed = ParseNumber(words[index]);
    valid = valid && parsed;
    return parsed.value_or(0);
  };
  if (valid) {
    CopyCommand copy{words[1], number(2), {words[3], number(4), number(5)}};
    if (words[6] != "-") copy.stream = words[6];
    if (words.size() == 10) copy.part_of = {number(7), number(8), number(9)};
    if (valid) return copy;
  }
  return Error(Reason::kInvalidArgument,
               R"(the request is not "copy DESTINATION OFFSET SOURCE OFFSET SIZE STREAM", )"
               R"(with or without "WRITE_ID OFFSET SIZE")");
}

}  // namespace

TransferRequests::~TransferRequests() {
  if (!lease_) return;
  lease_->tenant().transfer_connections.Remove();
  lease_->transfer_connections().Remove();
}

absl::Status TransferRequests::MakeSlot(std::string_view request) {
  PacketContext context(socket_, request);
  UniqueFd descriptor;
  RETURN_IF_ERROR(dispatcher_.WithLease(
      {"Allocate", Role::kReadOnly}, context, [&](Call& call) -> absl::Status {
        RETURN_IF_ERROR(call.authenticated().ExpectMayMap());
        RETURN_IF_ERROR(Bind(call.lease()));
        if (slot_) return Error(Reason::kInvalidArgument, "the connection has a slot already");
        Caller& caller = call.caller();
        ASSIGN_OR_RETURN(View slot, caller.NewStorage(kTransferSlotBytes, "",
                                                      {.pinned = true, .staging = true}));
        RETURN_IF_ERROR(Await(slot.storage()->zeroed(), caller.interrupt()));
        ASSIGN_OR_RETURN(Ticket exported,
                         Export::Create({&slot, 1}, lease_->holder(),
                                        {.writable = true, .budget = lease_->budget()}));
        exported->MarkMapped();
        ASSIGN_OR_RETURN(descriptor, exported->OpenBlock(0));
        slot_ = std::move(slot);
        slot_export_ = std::move(exported);
        return absl::OkStatus();
      }));
  return SendPacket(socket_, "ok", {&descriptor, 1});
}

absl::Status TransferRequests::Copy(std::string_view request) {
  PacketContext context(socket_, request);
  RETURN_IF_ERROR(
      dispatcher_.WithLease({"Copy", Role::kReadOnly}, context, [&](Call& call) -> absl::Status {
        call.EndWithConnection();
        RETURN_IF_ERROR(Bind(call.lease()));
        ASSIGN_OR_RETURN(const CopyCommand copy, ParseCopy(context.command()));
        ASSIGN_OR_RETURN(const View to, Find(call.caller(), copy.to));
        ASSIGN_OR_RETURN(const View from, Find(call.caller(), copy.from.handle));
        return CopyRange(call.caller(), to, copy.to_offset, from, copy.from.offset, copy.from.size,
                         {copy.stream, /*wait=*/true}, copy.part_of);
      }));
  return SendPacket(socket_, "ok");
}

absl::Status TransferRequests::Bind(const std::shared_ptr<Lease>& lease) {
  // Each has a thread. A client needs 32 for its slots, and one for each copy of pinned memory.
  constexpr std::uint64_t kPerLease = 64;
  if (lease_ == lease) return absl::OkStatus();
  if (lease_) return Error(Reason::kOtherLease, "the connection serves another lease");
  if (!lease->transfer_connections().Add(kPerLease)) {
    return LimitReached("lease", kPerLease, "connections for transfers");
  }
  const std::uint64_t limit = dispatcher_.engine().limits().calls_in_flight;
  if (!lease->tenant().transfer_connections.Add(limit)) {
    lease->transfer_connections().Remove();
    return LimitReached("tenant", limit, "connections for transfers");
  }
  lease_ = lease;
  return absl::OkStatus();
}

absl::StatusOr<View> TransferRequests::Find(const Caller& caller, std::string_view handle) const {
  if (handle != "slot") return caller.Find<View>(handle);
  if (slot_) return *slot_;
  return Error(Reason::kUnknownHandle, "the connection has no slot");
}

}  // namespace gpumemd::server
