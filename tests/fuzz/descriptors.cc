// On the descriptor socket, only an exact ticket maps, once, and gives its own bytes. Nothing stays
// open or allocated afterwards. Only a lease's token opens a ring.
//
// Each line is a packet, in which $0, $1 and $2 stand for tickets, and $L for the metadata that
// names the lease.

#include <sys/socket.h>

#include <array>

#include "absl/strings/str_replace.h"
#include "common/base/descriptor_socket.h"
#include "server/operations/buffers.h"
#include "server/operations/copies.h"
#include "server/operations/exports.h"
#include "server/transport/socket/descriptor_service.h"
#include "tests/fuzz/engine.h"

namespace gpumemd::server {
namespace {

struct Issued {
  char fill;
  std::uint64_t offset;
};

void Converse(Caller& caller, int socket, std::span<const UniqueFd> unasked,
              std::string_view input) {
  std::map<std::string, Issued> unused;
  std::map<std::string, std::string> tickets;
  for (const char digit : {'0', '1', '2'}) {
    const std::string handle = Allocate(caller, 1, {}).value().handle;
    Require(Memset(caller, {handle}, digit, 1, {}).ok());
    const IssuedTicket issued = IssueTicket(caller, {{handle}, digit == '0'}).value();
    unused[issued.id] = {digit, issued.ticket->ranges().front().offset};
    tickets[{'$', digit}] = issued.id;
  }
  tickets["$L"] = "\ngpumemd-lease: " + caller.lease().token().ToString();

  while (!input.empty()) {
    const std::string request = absl::StrReplaceAll(std::string(TakeLine(input)), tickets);
    if (request.empty()) continue;  // It would read as the connection's end.
    Require(SendPacket(socket, request, unasked).ok());
    const Packet reply = ReceivePacket(socket).value();

    const auto [verb, argument] = SplitWord(Split(request, '\n').front());
    if (verb == "ring" && ErrorIn(reply).ok()) {
      Require(request.find(tickets["$L"]) != std::string::npos && reply.descriptors.size() == 1);
      return;
    }
    const auto ticket = unused.find(std::string(argument));
    const bool maps = verb == "map" && ticket != unused.end();
    Require(ErrorIn(reply).ok() == (maps || verb == "release"));
    Require(reply.descriptors.size() == (maps ? 1 : 0));
    if (maps) {
      char byte = 0;
      ::pread(reply.descriptors[0].get(), &byte, 1, static_cast<off_t>(ticket->second.offset));
      Require(byte == ticket->second.fill);
    }
    if (ErrorIn(reply).ok() && ticket != unused.end()) unused.erase(ticket);
  }
}

void Fuzz(std::string_view input) {
  std::array<int, 2> sockets{};
  std::array<int, 2> pipe{};
  Require(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()) == 0 &&
          ::pipe(pipe.data()) == 0);
  const UniqueFd read_end(pipe[0]);
  Dispatcher dispatcher(SharedEngine(), [](const CallContext&) {
    return std::make_shared<const Principal>(Principal{.tenant = "a"});
  });
  DescriptorService service(dispatcher,
                            [](std::string_view) -> const EncodedMethod* { return nullptr; });
  {
    const UniqueFd client(sockets[0]);
    const UniqueFd write_end(pipe[1]);
    service.Serve(UniqueFd(sockets[1]));
    Session session("a");
    Converse(session.caller, client.get(), {&write_end, 1}, input);
  }
  // This ends only when the daemon has closed every descriptor that it was sent.
  char byte = 0;
  Require(TEMP_FAILURE_RETRY(::read(read_end.get(), &byte, 1)) == 0);
  AwaitEmptyEngine();
}

}  // namespace
}  // namespace gpumemd::server

FUZZ_TARGET(gpumemd::server::Fuzz)
