#include "server/peers/fleet.h"

#include <netdb.h>

#include <algorithm>
#include <array>
#include <future>
#include <map>
#include <thread>

#include "common/status.h"
#include "server/log/log.h"
#include "server/sync/parallel.h"

namespace gpumemd::server {
namespace {

constexpr int kAskers = 64;
constexpr std::size_t kChildren = 2;
// Each load waits this long for a peer whose machine has gone.
constexpr std::chrono::milliseconds kAnswerTime(2000);

struct Members {
  std::vector<PeerAddress> addresses;
  // Whether some came from a name in DNS, which learns of a new daemon only after a while.
  bool may_lag = false;
};

Members Resolve(const std::vector<Address>& fleet) {
  Members members;
  for (const Address& name : fleet) {
    const addrinfo hints{.ai_socktype = SOCK_STREAM};
    addrinfo* list = nullptr;
    const int error = ::getaddrinfo(name.host().c_str(), nullptr, &hints, &list);
    if (error != 0) Log(Level::kDebug, "cannot resolve {}: {}", name.host(), ::gai_strerror(error));
    bool is_literal = false;
    for (const addrinfo* each = list; each != nullptr; each = each->ai_next) {
      std::array<char, NI_MAXHOST> host{};
      ::getnameinfo(each->ai_addr, each->ai_addrlen, host.data(), host.size(), nullptr, 0,
                    NI_NUMERICHOST);
      is_literal |= name.host() == host.data();
      const auto address =
          Address::Parse(each->ai_family == AF_INET6 ? Format("[{}]:{}", host.data(), name.port())
                                                     : Format("{}:{}", host.data(), name.port()));
      if (address.ok()) members.addresses.push_back({*address, name.host()});
    }
    if (list != nullptr) ::freeaddrinfo(list);
    members.may_lag |= !is_literal && !name.is_loopback();
  }
  return members;
}

// A resolver can be silent for long, and cannot be interrupted.
absl::StatusOr<Members> ResolveInBackground(const std::vector<Address>& fleet,
                                            Interrupt interrupt) {
  const auto result = std::make_shared<std::promise<Members>>();
  std::future<Members> members = result->get_future();
  ASSIGN_OR_RETURN(std::jthread thread, StartThread([result, fleet](const std::stop_token&) {
                     result->set_value(Resolve(fleet));
                   }));
  thread.detach();
  while (members.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
    RETURN_IF_ERROR(interrupt());
  }
  return members.get();
}

struct Answer {
  PeerAddress peer;
  std::optional<std::uint64_t> ticket;
};

// By instance, as a daemon may have several addresses.
absl::StatusOr<std::map<std::uint64_t, Answer>> AskAll(Peers& peers,
                                                       const std::vector<PeerAddress>& addresses,
                                                       const std::string& tenant,
                                                       const ContentQuery& own,
                                                       Interrupt interrupt) {
  std::mutex mutex;
  std::map<std::uint64_t, Answer> answers;
  absl::Status first_failure;
  std::size_t failures = 0;
  const auto ask = [&](int, std::uint64_t index, Interrupt stop) {
    const auto link =
        peers.Dial(addresses[index], tenant, std::min(kAnswerTime, peers.options().timeout));
    const auto status = link.ok() ? (*link)->FindContent(own, stop) : link.status();
    const std::lock_guard lock(mutex);
    if (status.ok()) answers.emplace(status->instance, Answer{addresses[index], status->ticket});
    first_failure.Update(status.status());
    failures += status.ok() ? 0 : 1;
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(InParallel(kAskers, addresses.size(), ask, interrupt));
  if (failures > 0) {
    Log(Level::kWarning, "passing over {} of {} peers: {}", failures, addresses.size(),
        MessageOf(first_failure));
  }
  return answers;
}

std::optional<Parent> ParentAmong(const std::map<std::uint64_t, Answer>& answers,
                                  const ContentQuery& own, const std::set<std::uint64_t>& failed) {
  std::vector<Parent> complete;
  std::multimap<std::uint64_t, Parent> earlier;
  for (const auto& [instance, answer] : answers) {
    if (!answer.ticket || *answer.ticket >= own.ticket || failed.contains(instance)) continue;
    if (answer.ticket == kComplete) {
      complete.push_back({answer.peer, instance});
    } else {
      earlier.emplace(*answer.ticket, Parent{answer.peer, instance});
    }
  }
  const std::size_t roots = std::max<std::size_t>(kChildren * complete.size(), 1);
  if (earlier.size() >= roots) {
    return std::next(earlier.begin(),
                     static_cast<std::ptrdiff_t>((earlier.size() - roots) / kChildren))
        ->second;
  }
  if (complete.empty()) return std::nullopt;
  // Different models begin at different daemons.
  return complete[(std::hash<std::string>()(own.key) % complete.size() + earlier.size()) %
                  complete.size()];
}

}  // namespace

absl::StatusOr<std::optional<Parent>> ChooseParent(Peers& peers, const std::string& tenant,
                                                   const ContentQuery& own,
                                                   const std::set<std::uint64_t>& failed,
                                                   Interrupt interrupt) {
  const PeerOptions& options = peers.options();
  if (options.fleet.empty()) return std::nullopt;
  while (true) {
    ASSIGN_OR_RETURN(const Members members, ResolveInBackground(options.fleet, interrupt));
    ASSIGN_OR_RETURN(const auto answers, AskAll(peers, members.addresses, tenant, own, interrupt));
    std::optional<Parent> parent = ParentAmong(answers, own, failed);
    // Daemons that start together would otherwise each go to the source before DNS has any of them.
    const bool is_listed = answers.contains(peers.context().leases.instance());
    if (parent || is_listed || !members.may_lag || peers.uptime() > options.timeout) return parent;
    RETURN_IF_ERROR(Sleep(options.timeout / 30, interrupt));
  }
}

}  // namespace gpumemd::server
