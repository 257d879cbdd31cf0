// Prints, as JSON, what an operation costs in microseconds beside many handles or leases. Each pair
// of daemons is measured in turns, so that the machine's moods fall on both alike.

#include <algorithm>
#include <chrono>
#include <iostream>

#include "common/process.h"
#include "common/status.h"
#include "gpumemd/client.h"
#include "gpumemd/test_daemon.h"

namespace gpumemd {
namespace {

constexpr std::size_t kBatch = 10'000;

// A daemon with a client that has `handles` handles, each to a storage of its own, and others
// beside it so that there are `leases` leases.
struct Crowd {
  static absl::StatusOr<Crowd> Gather(std::size_t handles, std::size_t leases) {
    ASSIGN_OR_RETURN(auto daemon, TestDaemon::Start());
    Crowd crowd{std::move(daemon)};
    while (crowd.clients.size() < leases) {
      ASSIGN_OR_RETURN(const Client client, Client::Connect(crowd.daemon->address()));
      crowd.clients.push_back(client);
    }
    Batch batch;
    while (batch.size() < kBatch) batch.Allocate(256);
    while (crowd.held.size() * kBatch < handles) {
      RETURN_IF_ERROR(crowd.held.emplace_back(crowd.clients.front().Run(batch)).status());
    }
    return crowd;
  }

  std::unique_ptr<TestDaemon> daemon;
  std::vector<Client> clients = {};
  std::vector<BatchResult> held = {};
};

// Each returns how many operations it did.
absl::StatusOr<std::size_t> InABatch(const Client& client) {
  Batch batch;
  std::array<std::byte, 1> found{};
  while (batch.size() < kBatch) {
    const auto buffer = batch.Allocate(256);
    batch.Memset(buffer, 7);
    batch.Download(buffer, found);
    batch.Release(buffer);
  }
  RETURN_IF_ERROR(client.Run(batch).status());
  if (found[0] != std::byte{7}) return Error(Reason::kDeviceError, "a batch gave wrong bytes");
  return kBatch;
}

absl::StatusOr<std::size_t> OneByOne(const Client& client) {
  // Long enough for the scheduler to give the client and the daemon a CPU each.
  constexpr std::size_t kBuffers = 10'000;
  for (std::size_t i = 0; i < kBuffers; ++i) {
    ASSIGN_OR_RETURN(const Buffer buffer, client.Allocate(256));
    RETURN_IF_ERROR(buffer.Memset(7));
    RETURN_IF_ERROR(buffer.Release());
  }
  return 3 * kBuffers;
}

// The first crowd has `few` of `what`.
absl::Status Compare(std::string_view what, std::size_t few, const std::array<Crowd, 2>& crowds) {
  for (const auto work : {InABatch, OneByOne}) {
    std::array<std::array<double, 15>, 2> times{};
    for (std::size_t round = 0; round < times[0].size(); ++round) {
      for (std::size_t side = 0; side < crowds.size(); ++side) {
        const auto start = std::chrono::steady_clock::now();
        ASSIGN_OR_RETURN(const std::size_t count, work(crowds.at(side).clients.front()));
        const std::chrono::duration<double, std::micro> time =
            std::chrono::steady_clock::now() - start;
        times.at(side).at(round) = time.count() / static_cast<double>(count);
      }
    }
    for (auto& side : times) std::ranges::sort(side);
    std::cout << fmt::format(R"({{"beside":"{}","few":{},"batched":{},"few_us":{},"many_us":{}}})",
                             what, few, work == InABatch, times[0][7], times[1][7])
              << '\n';
  }
  return absl::OkStatus();
}

absl::Status Run() {
  {
    ASSIGN_OR_RETURN(Crowd few, Crowd::Gather(100'000, 1));
    ASSIGN_OR_RETURN(Crowd many, Crowd::Gather(1'000'000, 1));
    RETURN_IF_ERROR(Compare("handles", 100'000, {std::move(few), std::move(many)}));
  }
  ASSIGN_OR_RETURN(Crowd few, Crowd::Gather(kBatch, 100));
  ASSIGN_OR_RETURN(Crowd many, Crowd::Gather(kBatch, 1000));
  return Compare("leases", 100, {std::move(few), std::move(many)});
}

}  // namespace
}  // namespace gpumemd

int main() {
  gpumemd::PrepareServerProcess({});  // For the open files.
  const absl::Status status = gpumemd::Run();
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
