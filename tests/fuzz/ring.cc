// Whatever a client puts in its ring, it reaches no byte that its handles do not allow, and nothing
// stays allocated afterwards.
//
// The input is a row of steps, each of which posts a message or scribbles on the ring.

#include <sys/socket.h>

#include <array>

#include "common/base/descriptor_socket.h"
#include "server/operations/copies.h"
#include "server/transport/ring/ring_connection.h"
#include "tests/fuzz/engine.h"

namespace gpumemd::server {
namespace {

using ring::Kind;

constexpr std::uint64_t kPart = 64;

// Its response has the length that its request gives, in KiB.
constexpr EncodedMethod kEcho{"Echo", [](Caller&, std::string_view request, std::string& response) {
                                response.assign(TakeBelow(request, 128) * kKiB, 'x');
                                return absl::OkStatus();
                              }};

const EncodedMethod* FindEcho(std::string_view name) {
  return name == kEcho.name ? &kEcho : nullptr;
}

// The script of one client.
class Steps {
 public:
  Steps(std::string_view input, std::span<const std::string> ids, ring::Memory& memory, int socket)
      : input_(input),
        ids_(ids),
        memory_(memory),
        ring_(memory, ring::Endpoint::Side::kClient, socket) {}

  void Run() {
    while (!input_.empty()) Step();
  }

 private:
  std::uint64_t Number() {
    const std::uint64_t small = TakeBelow(input_, 2 * kPart);
    constexpr std::array<std::uint64_t, 8> kBases = {
        0, 0, 0, 0, 0, kBlockBytes - kPart, 1ULL << 63, -kPart};
    return kBases.at(TakeBelow(input_, kBases.size())) + small;
  }
  std::string_view Text() {
    const std::size_t choice = TakeBelow(input_, ids_.size() + 1);
    return choice < ids_.size() ? ids_[choice] : TakeLine(input_);
  }

  void Step() {
    // Braces, so that the input is taken in order.
    const auto post = [this](Kind kind, const auto& fields) {
      std::apply([&](const auto&... all) { ring_.Post(kind, all...); }, fields);
    };
    const std::string_view none;
    switch (const auto kind = static_cast<Kind>(TakeBelow(input_, 10))) {
      case Kind::kCall:
        return post(kind, std::tuple{Text(), none, Text(), TakeLine(input_)});
      case Kind::kNext:
        return ring_.Post(kind);
      case Kind::kStage:
        return post(kind, std::tuple{none, none, TakeBelow(input_, 4) * kMiB});
      case Kind::kUpload:
      case Kind::kDownload:
        return post(kind, std::tuple{Text(), none, Text(), Number(), Number(), Text(), Text()});
      case Kind::kStripe:
        return post(kind, std::tuple{Number(), Number(), Number()});
      default:
        return Scribble();
    }
  }

  void Scribble() {
    auto* queue = reinterpret_cast<char*>(&memory_.to_daemon);
    const std::size_t line = TakeBelow(input_, 256);
    TakeLine(input_).copy(queue + (line * 128) + TakeBelow(input_, 128), 1024);
  }

  std::string_view input_;
  const std::span<const std::string> ids_;
  ring::Memory& memory_;
  ring::Endpoint ring_;
};

std::string Filled(Caller& caller, std::uint64_t size, char value, StorageOptions options = {}) {
  const std::string handle = Allocate(caller, size, {}, options).value().handle;
  Require(Memset(caller, {handle}, value, 1, {.wait = true}).ok());
  return handle;
}

bool Holds(const Caller& caller, const Extent& extent, char value) {
  const View view = caller.Find<View>(extent.handle)->Slice(extent.offset, extent.size, "").value();
  return std::all_of(view.address().host(), view.address().host() + view.size(),
                     [value](std::byte byte) { return byte == std::byte(value); });
}

void Fuzz(std::string_view input) {
  std::array<int, 2> sockets{};
  Require(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()) == 0);
  const UniqueFd client(sockets[0]);
  const UniqueFd daemon(sockets[1]);
  const Dispatcher dispatcher(SharedEngine(), [](const CallContext&) {
    return std::make_shared<const Principal>(Principal{.tenant = "a"});
  });
  {
    Session own("a");
    Session other("a");
    // The client is told of the middle of this, and of its start to read.
    const std::string whole = Filled(own.caller, 3 * kPart, 'w');
    const std::vector<std::string> ids = {
        "",
        Retain(own.caller, {whole, kPart, kPart}, false).value().handle,
        Retain(own.caller, {whole, 0, kPart}, true).value().handle,
        Filled(own.caller, kPart, 'p'),
        Filled(other.caller, kPart, 'o'),
        std::string(kEcho.name),
        "7"};

    const std::string request = "ring 1\ngpumemd-lease: " + own.lease->token().ToString();
    const auto connection =
        RingConnection::Open(dispatcher, FindEcho, daemon.get(), request).value();
    const Packet answer = ReceivePacket(client.get()).value();
    const auto memory =
        ring::MapShared(answer.descriptors.at(0).get(), sizeof(ring::Memory)).value();
    Steps(input, ids, *static_cast<ring::Memory*>(memory.get()), client.get()).Run();
    ::shutdown(client.get(), SHUT_WR);
    connection->Serve();

    Require(own.lease->Synchronize(Uninterrupted).ok());
    Require(Holds(own.caller, {whole, 0, kPart}, 'w') &&
            Holds(own.caller, {whole, 2 * kPart}, 'w'));
    Require(Holds(other.caller, {ids[4]}, 'o'));
    const View middle = own.caller.Find<View>(ids[1]).value();
    Require(std::count(middle.address().host(), middle.address().host() + kPart, std::byte{'o'}) ==
            0);
    Require(middle.storage()->Seal().ok());  // No write has stayed open.
  }
  AwaitEmptyEngine();
}

}  // namespace
}  // namespace gpumemd::server

FUZZ_TARGET(gpumemd::server::Fuzz)
