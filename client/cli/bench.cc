// The bench command: what this client gets from this daemon, on random data that is then verified.

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>

#include "absl/functional/function_ref.h"
#include "client/cli/commands.h"
#include "client/cli/json.h"
#include "client/cli/text.h"
#include "common/base/host.h"
#include "common/chunk.h"
#include "common/size.h"
#include "common/status.h"
#include "gpumemd/pinned_buffer.h"

namespace gpumemd::cli {
namespace {

constexpr std::uint64_t kSmallBytes = 4 * kKiB;

// Seconds, in no order.
class Samples {
 public:
  absl::Status Time(absl::FunctionRef<absl::Status()> work) {
    const auto start = std::chrono::steady_clock::now();
    RETURN_IF_ERROR(work());
    seconds_.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    return absl::OkStatus();
  }

  double Quantile(double q) {
    std::ranges::sort(seconds_);
    return seconds_.at(static_cast<std::size_t>(q * static_cast<double>(seconds_.size())));
  }

 private:
  std::vector<double> seconds_;
};

std::vector<std::byte> RandomBytes(std::uint64_t size) {
  std::vector<std::byte> bytes(size);
  const std::uint64_t share = (size / AvailableCpus()) + 1;
  {
    std::vector<std::jthread> threads;
    for (std::uint64_t begin = 0; begin < size; begin += share) {
      threads.emplace_back([part = std::span(bytes).subspan(begin, std::min(share, size - begin))] {
        std::mt19937_64 random(std::random_device{}());
        for (std::size_t i = 0; i < part.size(); i += sizeof(std::uint64_t)) {
          const std::uint64_t word = random();
          std::memcpy(&part[i], &word, std::min(sizeof word, part.size() - i));
        }
      });
    }
  }
  return bytes;
}

absl::Status Verify(Bytes found, Bytes expected, std::string_view what) {
  if (std::memcmp(found.data(), expected.data(), expected.size()) == 0) return absl::OkStatus();
  return Error(Reason::kDeviceError, "{} gave wrong bytes", what);
}

class Benchmark {
 public:
  Benchmark(const Client& client, const BenchArguments& arguments)
      : client_(client),
        where_{.device = arguments.device},
        runs_(arguments.runs),
        parts_(arguments.parts),
        data_(RandomBytes(arguments.size)),
        back_(arguments.size) {}

  absl::Status Run() {
    ASSIGN_OR_RETURN(const Buffer buffer, client_.Allocate(data_.size(), where_));
    const bool local = client_.transfer_path().kind == TransferPath::Kind::kSharedMemory;
    json_ = {{"device", buffer.device()}, {"transfer_path", local ? "shared_memory" : "grpc"}};
    rows_.push_back({"device and path", buffer.device() + (local ? ", shared memory" : ", gRPC")});
    const auto wanted = [this](const char* part) { return std::ranges::count(parts_, part) > 0; };
    if (wanted("transfers")) RETURN_IF_ERROR(Transfers("", buffer, data_, back_));
    if (wanted("sizes")) RETURN_IF_ERROR(Sizes(buffer));
    if (wanted("pinned") && local) RETURN_IF_ERROR(Pinned(buffer));
    if (wanted("device")) RETURN_IF_ERROR(DeviceWork(buffer));
    if (wanted("calls")) RETURN_IF_ERROR(SingleCalls());
    return wanted("batches") ? Batches() : absl::OkStatus();
  }

  const Json& json() const { return json_; }
  const Rows& rows() const { return rows_; }

 private:
  // The median of the runs, after one to warm up.
  absl::StatusOr<double> Median(absl::FunctionRef<absl::Status()> work) const {
    RETURN_IF_ERROR(work());
    Samples samples;
    for (int run = 0; run < runs_; ++run) RETURN_IF_ERROR(samples.Time(work));
    return samples.Quantile(0.5);
  }

  absl::Status Rate(const std::string& name, std::uint64_t size, std::uint64_t repeats,
                    absl::FunctionRef<absl::Status()> work) {
    ASSIGN_OR_RETURN(const double seconds, Median(work));
    json_[name + "_gb_per_s"][std::to_string(size)] =
        static_cast<double>(size * repeats) / seconds / 1e9;
    rows_.push_back({fmt::format("{} of {}", name, FormatSize(size)),
                     FormatRate(size * repeats, std::chrono::duration<double>(seconds))});
    return absl::OkStatus();
  }

  void Latency(const std::string& name, Samples& samples) {
    const double median = samples.Quantile(0.5) * 1e6;
    const double p99 = samples.Quantile(0.99) * 1e6;
    json_[name + "_us"] = {{"median", median}, {"p99", p99}};
    rows_.push_back({name + " call", fmt::format("{:.0f} µs median, {:.0f} µs p99", median, p99)});
  }

  absl::Status Transfers(const std::string& prefix, const Buffer& buffer, Bytes data,
                         MutableBytes back) {
    const std::uint64_t repeats = std::clamp<std::uint64_t>(64 * kMiB / data.size(), 1, 100);
    const auto repeated = [&](const std::string& name, absl::FunctionRef<absl::Status()> transfer) {
      return Rate(prefix + name, data.size(), repeats, [&]() -> absl::Status {
        for (std::uint64_t i = 0; i < repeats; ++i) RETURN_IF_ERROR(transfer());
        return absl::OkStatus();
      });
    };
    RETURN_IF_ERROR(buffer.Memset(0));
    std::memset(back.data(), 0, back.size());
    RETURN_IF_ERROR(repeated("upload", [&] { return buffer.Upload(data); }));
    RETURN_IF_ERROR(repeated("download", [&] { return buffer.Download(back); }));
    return Verify(back, data, "upload and download");
  }

  absl::Status Sizes(const Buffer& buffer) {
    for (std::uint64_t size = 4 * kKiB; size <= 64 * kMiB && size < data_.size(); size *= 4) {
      RETURN_IF_ERROR(
          Transfers("", buffer, std::span(data_).first(size), std::span(back_).first(size)));
    }
    return absl::OkStatus();
  }

  absl::Status Pinned(const Buffer& buffer) {
    ASSIGN_OR_RETURN(const auto data, PinnedBuffer<std::byte>::Allocate(client_, data_.size()));
    ASSIGN_OR_RETURN(const auto back, PinnedBuffer<std::byte>::Allocate(client_, data_.size()));
    std::memcpy(data.span().data(), data_.data(), data_.size());
    return Transfers("pinned_", buffer, data.span(), back.span());
  }

  // Queues the work back to back, one call each, and then waits once.
  absl::Status DeviceWork(const Buffer& source) {
    const std::uint64_t size = std::min(source.size(), kGiB);
    const int repeats = source.device().starts_with("cpu") ? 2 : 100;
    ASSIGN_OR_RETURN(const Buffer target, client_.Allocate(size, where_));
    RETURN_IF_ERROR(source.Upload(std::span(data_).first(size)));
    const auto queued = [&](const std::string& name, absl::FunctionRef<absl::Status()> queue) {
      return Rate(name, size, repeats, [&]() -> absl::Status {
        for (int i = 0; i < repeats; ++i) RETURN_IF_ERROR(queue());
        return client_.Synchronize();
      });
    };
    const MutableBytes back = std::span(back_).first(size);
    RETURN_IF_ERROR(queued("memset", [&] { return target.Memset(0x5A); }));
    RETURN_IF_ERROR(target.Download(back));
    RETURN_IF_ERROR(Verify(back, std::vector(size, std::byte{0x5A}), "memset"));
    RETURN_IF_ERROR(queued("copy", [&] { return target.CopyFrom(source, {.size = size}); }));
    RETURN_IF_ERROR(target.Download(back));
    return Verify(back, std::span(data_).first(size), "copy");
  }

  absl::Status SingleCalls() {
    Samples empty;
    Samples allocate;
    Samples memset;
    Samples release;
    const Batch nothing;
    for (int i = 0; i < 1000 * runs_; ++i) {
      absl::StatusOr<Buffer> buffer;
      RETURN_IF_ERROR(empty.Time([&] { return client_.Run(nothing).status(); }));
      RETURN_IF_ERROR(
          allocate.Time([&] { return (buffer = client_.Allocate(kSmallBytes, where_)).status(); }));
      RETURN_IF_ERROR(memset.Time([&] { return buffer->Memset(1); }));
      RETURN_IF_ERROR(release.Time([&] { return buffer->Release(); }));
    }
    Latency("empty", empty);
    Latency("allocate", allocate);
    Latency("memset", memset);
    Latency("release", release);
    return client_.Synchronize();
  }

  // Each round allocates, fills, copies from and releases a small buffer. The time includes
  // building the batches, and waiting for the device at the end.
  absl::Status Batches() {
    constexpr std::uint64_t kBatches = 20;
    constexpr std::uint64_t kRounds = 1000;
    ASSIGN_OR_RETURN(const Buffer results, client_.Allocate(kRounds * kSmallBytes, where_));
    std::uint64_t operations = 0;
    std::mt19937 random(std::random_device{}());
    std::vector<std::byte> expected(results.size());
    ASSIGN_OR_RETURN(const double seconds, Median([&]() -> absl::Status {
                       operations = 0;
                       for (std::uint64_t n = 0; n < kBatches; ++n) {
                         Batch batch;
                         for (std::uint64_t round = 0; round < kRounds; ++round) {
                           const std::uint8_t value = random();
                           const Planned<Buffer> scratch = batch.Allocate(kSmallBytes, where_);
                           batch.Memset(scratch, value);
                           batch.Copy(results, scratch, {.offset = round * kSmallBytes});
                           batch.Release(scratch);
                           if (n + 1 == kBatches)
                             std::memset(&expected[round * kSmallBytes], value, kSmallBytes);
                         }
                         RETURN_IF_ERROR(client_.Run(batch).status());
                         operations += batch.size();
                       }
                       return client_.Synchronize();
                     }));
    const double rate = static_cast<double>(operations) / seconds;
    json_["batched_operations_per_s"] = rate;
    rows_.push_back({"batched operations", fmt::format("{:.0f} a second", rate)});
    ASSIGN_OR_RETURN(const auto found, results.Download());
    return Verify(found, expected, "a batch");
  }

  const Client& client_;
  const AllocateOptions where_;
  const int runs_;
  const std::vector<std::string> parts_;
  const std::vector<std::byte> data_;
  std::vector<std::byte> back_;
  Json json_;
  Rows rows_ = {{"WORK", "RESULT"}};
};

}  // namespace

absl::Status Bench(const Context& context, const BenchArguments& arguments) {
  if (const std::uint64_t most = AvailableHostMemory().bytes / 3;
      arguments.size == 0 || arguments.size > most) {
    return Error(Reason::kInvalidArgument,
                 "the size must be above 0 and at most {}, a third of this host's available memory",
                 FormatSize(most));
  }
  Benchmark benchmark(context.client, arguments);
  RETURN_IF_ERROR(benchmark.Run());
  context.json ? PrintJson(benchmark.json()) : PrintTable(benchmark.rows());
  return absl::OkStatus();
}

}  // namespace gpumemd::cli
