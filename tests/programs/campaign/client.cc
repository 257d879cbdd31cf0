// One client of the fault campaign: runs seeded random operations until SIGTERM, and checks every
// byte that it reads against a model. It ends with status 1 on a wrong byte or a wrong error, and
// by SIGALRM if an operation hangs. What becomes of its bundle it only reports, on standard output;
// history.py judges that, as this process may be killed.
//
//   campaign_client ADDRESS INDEX CLIENTS SEED LARGEST_BYTES

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <future>
#include <list>
#include <random>
#include <thread>

#include "common/status.h"
#include "gpumemd/client.h"

namespace gpumemd {
namespace {

using namespace std::chrono_literals;
using ByteVector = std::vector<std::byte>;

constexpr unsigned kHangSeconds = 120;
constexpr std::size_t kMostBuffers = 6;
// How often a lease may be seen with what interrupted calls left, while that is being given back.
constexpr int kAudits = 100;

// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): for the signal handler.
volatile std::sig_atomic_t stopping = 0;

template <typename... Args>
void Say(fmt::format_string<Args...> format, Args&&... args) {
  const std::string line = fmt::format(format, std::forward<Args>(args)...) + "\n";
  std::ignore = ::write(STDOUT_FILENO, line.data(), line.size());
}

void Require(bool condition, std::string_view otherwise) {
  if (condition) return;
  Say("wrong {}", otherwise);
  std::_Exit(EXIT_FAILURE);
}

// Whether a failure is one that the faults explain.
bool IsFault(const absl::Status& status) {
  constexpr std::array kExplained = {
      Reason::kUnreachable, Reason::kTimeout,      Reason::kLeaseEnded, Reason::kOtherDaemon,
      Reason::kCancelled,   Reason::kShuttingDown, Reason::kNotLocal};
  return std::ranges::count(kExplained, ReasonOf(status)) > 0;
}

bool IsSafe(const BundleInfo& info) { return info.kept || info.durable; }

ByteVector BytesOf(std::uint64_t seed, std::size_t size) {
  std::vector<std::uint64_t> words((size / 8) + 1);
  for (std::uint64_t& word : words) {
    seed = (seed * 6364136223846793005U) + 1442695040888963407U;
    word = seed ^ (seed >> 29);
  }
  const auto bytes = std::as_bytes(std::span(words)).first(size);
  return {bytes.begin(), bytes.end()};
}

bool Equal(std::span<const std::byte> a, std::span<const std::byte> b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0);
}

class Actor {
 public:
  Actor(std::string address, int index, int clients, std::uint64_t seed, std::size_t largest)
      : address_(std::move(address)),
        name_(fmt::format("client{}", index)),
        index_(index),
        clients_(clients),
        largest_(largest),
        random_(seed) {}

  void Step() {
    const absl::Status status = client_ ? Act() : Connect();
    Say("{}", status.ok() ? "done" : "fault");
    if (status.ok()) return;
    Require(IsFault(status),
            fmt::format("error {}: {}", ReasonName(ReasonOf(status)), MessageOf(status)));
    // After a mere timeout the lease may live on, and the model must still hold.
    if (ReasonOf(status) == Reason::kTimeout) {
      audits_left_ = kAudits;
      return;
    }
    buffers_.clear();
    client_.reset();
    std::this_thread::sleep_for(100ms);
  }

 private:
  struct Modelled {
    Buffer buffer;
    ByteVector bytes;
    // What it holds instead if an operation that failed did take effect.
    std::optional<ByteVector> perhaps = {};
  };

  struct Mapped {
    Mapping mapping;
    std::uint64_t seed;
  };

  std::size_t Below(std::size_t bound) { return random_() % bound; }
  std::size_t AnySize() { return 1 + Below(std::max<std::size_t>(largest_ >> Below(12), 1)); }
  std::string AnyDevice() { return Below(3) == 0 ? "cpu" : ""; }

  bool local() const { return address_.starts_with("unix:"); }
  // Of the local clients, every other one makes its calls and transfers in shared memory.
  bool uses_ring() const { return local() && index_ % 4 == 0; }

  absl::Status Connect() {
    label_ = fmt::format("{} {}", name_, random_());
    ASSIGN_OR_RETURN(client_, Client::Connect(address_, {.timeout = 3s,
                                                         .reconnect_timeout = 3s,
                                                         .ttl = 6s,
                                                         .connections = 2,
                                                         .shared_memory = uses_ring(),
                                                         .label = label_}));
    return absl::OkStatus();
  }

  absl::Status Act() {
    if (audits_left_ > 0) return AuditLease();
    if (Below(40) == 0) return Below(2) == 0 ? RacePublishWithUpload() : InterruptClaim();
    switch (Below(10)) {
      case 0:
        return ChangeOwnBundle();
      case 1:
        return ReadAnyBundle();
      case 2:
        return Allocate();
      default:
        break;
    }
    if (buffers_.empty()) return Allocate();
    const auto chosen = std::next(buffers_.begin(), static_cast<int>(Below(buffers_.size())));
    if (chosen->perhaps) return Check(*chosen);
    switch (Below(6)) {
      case 0:
        return Upload(chosen);
      case 1:
        return Memset(*chosen);
      case 2:
        return Shift(*chosen);
      case 3:
        return Reverse(*chosen);
      default:
        return Check(*chosen);
    }
  }

  absl::Status Allocate() {
    if (buffers_.size() == kMostBuffers) buffers_.pop_front();
    const std::size_t size = AnySize();
    ASSIGN_OR_RETURN(const Buffer buffer, client_->Allocate(size, {.device = AnyDevice()}));
    buffers_.push_back({buffer, ByteVector(size)});
    return absl::OkStatus();
  }

  absl::Status Upload(std::list<Modelled>::iterator target) {
    target->bytes = BytesOf(random_(), target->bytes.size());
    absl::Status status = target->buffer.Upload(target->bytes);
    if (!status.ok()) buffers_.erase(target);  // Its bytes are unspecified.
    return status;
  }

  static absl::Status Apply(Modelled& target, ByteVector after, absl::Status status) {
    (status.ok() ? target.bytes : target.perhaps.emplace()) = std::move(after);
    return status;
  }

  absl::Status Memset(Modelled& target) {
    ByteVector after = target.bytes;
    const std::size_t offset = Below(after.size());
    const std::size_t size = Below(((after.size() - offset) / 4) + 1);
    const auto value = static_cast<int>(Below(256));
    std::memset(&after[offset], value, size);
    return Apply(target, std::move(after),
                 target.buffer.Memset(value, {.offset = offset, .size = size}));
  }

  // Doing this twice gives other bytes than doing it once.
  absl::Status Shift(Modelled& target) {
    ByteVector after = target.bytes;
    const std::size_t distance = Below((after.size() / 4) + 1);
    std::memmove(after.data(), after.data() + distance, after.size() - distance);
    return Apply(target, std::move(after),
                 target.buffer.CopyFrom(target.buffer, {.source_offset = distance}));
  }

  // Through a copy plan, and another buffer.
  absl::Status Reverse(Modelled& target) {
    const auto size = static_cast<std::int64_t>(target.bytes.size());
    ASSIGN_OR_RETURN(const auto backwards, TensorLayout::Make(Dtype::kU8, {size}, {-1}, size - 1));
    ASSIGN_OR_RETURN(const Tensor reversed, Tensor{target.buffer, backwards}.Contiguous());
    ByteVector after(target.bytes.rbegin(), target.bytes.rend());
    return Apply(target, std::move(after), target.buffer.CopyFrom(reversed.buffer));
  }

  static absl::Status Check(Modelled& target) {
    ASSIGN_OR_RETURN(ByteVector found, target.buffer.Download());
    Require(Equal(found, target.bytes) || (target.perhaps && Equal(found, *target.perhaps)),
            "bytes in a buffer");
    target = {target.buffer, std::move(found)};
    return absl::OkStatus();
  }

  // Its seed is in its metadata, and 0 stands for none.
  absl::StatusOr<std::optional<Bundle>> OpenAndCheck(const std::string& name) {
    absl::StatusOr<Bundle> bundle = client_->Open(name);
    if (ReasonOf(bundle.status()) == Reason::kUnknownBundle) return std::nullopt;
    RETURN_IF_ERROR(bundle);
    Require(bundle->tensors().size() == 2, "count of tensors");
    for (const auto& [key, tensor] : bundle->tensors()) {
      ASSIGN_OR_RETURN(const ByteVector found, tensor.buffer.Download());
      Require(Equal(found, BytesOf(SeedOf(*bundle) + key.size(), found.size())),
              "bytes in a bundle");
    }
    return *bundle;
  }

  static std::uint64_t SeedOf(const Bundle& bundle) {
    return std::stoull(bundle.metadata().at("seed"));
  }

  absl::Status ChangeOwnBundle() {
    ASSIGN_OR_RETURN(const auto current, OpenAndCheck(name_));
    const std::uint64_t version = current ? current->info().version : kAbsent;
    Say("saw {} {} {:d} {}", current ? SeedOf(*current) : 0, version,
        current && IsSafe(current->info()), client_->info().instance);

    const std::size_t choice = current ? Below(5) : 0;
    const absl::Status status = choice == 3 ? client_->Move(name_, AnyDevice(), {version}).status()
                                : choice == 4 ? Unpublish(version)
                                              : Publish(version);
    // An attempt that was given up may have landed since, and another client may have it mapped.
    const Reason reason = ReasonOf(status);
    return reason == Reason::kVersionMismatch || reason == Reason::kBusy ? absl::OkStatus()
                                                                         : status;
  }

  absl::Status Publish(std::uint64_t expected) {
    const std::uint64_t seed = 1 + (random_() >> 1);
    Tensors tensors;
    for (const std::string_view key : {"a", "bb"}) {
      ASSIGN_OR_RETURN(const Buffer buffer, client_->Upload(BytesOf(seed + key.size(), AnySize()),
                                                            {.device = AnyDevice()}));
      tensors.emplace(key, Tensor::Bytes(buffer));
    }
    Say("try {} {}", seed, expected);
    ASSIGN_OR_RETURN(
        const BundleInfo info,
        client_->Publish(name_, tensors, {{{"seed", std::to_string(seed)}}, expected}));
    Say("ack {} {} {:d} {}", seed, info.version, IsSafe(info), client_->info().instance);
    return absl::OkStatus();
  }

  absl::Status Unpublish(std::uint64_t expected) {
    Say("try 0 {}", expected);
    ASSIGN_OR_RETURN(const UnpublishResult result, client_->Unpublish(name_, {expected}));
    Say("ack 0 0 {:d} {}", result.keeper_updated, client_->info().instance);
    return absl::OkStatus();
  }

  // The lease must come to hold nothing but the model's buffers.
  absl::Status AuditLease() {
    ASSIGN_OR_RETURN(const auto leases, client_->ListLeases());
    const bool clean = std::ranges::none_of(leases, [this](const LeaseInfo& lease) {
      return lease.label == label_ && lease.handles > buffers_.size();
    });
    if (clean) {
      audits_left_ = 0;
      Say("audited");
    } else {
      Require(--audits_left_ > 0, "handles left by an interrupted call");
      std::this_thread::sleep_for(100ms);
    }
    return absl::OkStatus();
  }

  // Stops a claim at any moment. Nobody else asks for the name, so the next must be granted.
  absl::Status InterruptClaim() {
    std::stop_source stop;
    {
      const std::jthread stopper([&stop, delay = std::chrono::microseconds(Below(3000))] {
        std::this_thread::sleep_for(delay);
        stop.request_stop();
      });
      const absl::Status status = client_->Claim(label_, {.stop = stop.get_token()}).status();
      if (ReasonOf(status) != Reason::kCancelled) RETURN_IF_ERROR(status);
    }
    const absl::Status next = client_->Claim(label_, {30s}).status();
    Require(MessageOf(next).find("in vain") == std::string::npos, "turn left by a stopped claim");
    if (next.ok()) Say("interrupted");
    return next;
  }

  // Publishes zeroed memory while an upload of two stripes fills it with ones.
  absl::Status RacePublishWithUpload() {
    const ByteVector ones(uses_ring() ? 2304 << 10 : 768 << 10, std::byte{1});
    ASSIGN_OR_RETURN(const Buffer buffer, client_->Allocate(ones.size(), {.device = AnyDevice()}));
    auto upload = std::async(std::launch::async, [&] { return buffer.Upload(ones); });
    const std::string name = "race" + name_;
    const PublishOptions options{.copy = Below(2) == 0};
    std::this_thread::sleep_for(std::chrono::microseconds(Below(20'000)));
    const auto published = client_->Publish(name, {{"data", Tensor::Bytes(buffer)}}, options);
    // After any other failure its bytes are unspecified.
    const absl::Status uploaded = upload.get();
    if (ReasonOf(uploaded) != Reason::kReadOnly) RETURN_IF_ERROR(uploaded);
    Say("raced");
    if (ReasonOf(published.status()) == Reason::kBusy) return absl::OkStatus();
    RETURN_IF_ERROR(published);

    // A restart may have lost it, and an attempt that was given up may have replaced it.
    const absl::StatusOr<Bundle> bundle = client_->Open(name);
    if (ReasonOf(bundle.status()) == Reason::kUnknownBundle) return absl::OkStatus();
    RETURN_IF_ERROR(bundle);
    if (bundle->info().version != published->version) return absl::OkStatus();
    ASSIGN_OR_RETURN(const ByteVector found, bundle->tensors().at("data").Download());
    Require(Equal(found, ones) || Equal(found, ByteVector(ones.size())), "mixture in a bundle");
    return absl::OkStatus();
  }

  // A mapping of host memory is kept until the next, through whatever happens meanwhile.
  absl::Status ReadAnyBundle() {
    if (mapped_ && !mapped_->mapping.cuda_device()) {
      const std::span found(mapped_->mapping.data(), mapped_->mapping.size());
      Require(Equal(found, BytesOf(mapped_->seed, found.size())), "bytes in a mapping");
    }
    ASSIGN_OR_RETURN(const auto bundle, OpenAndCheck(fmt::format("client{}", Below(clients_))));
    if (!bundle || !local()) return absl::OkStatus();
    const Buffer& buffer = bundle->tensors().at("a").buffer;
    if (!buffer.device().starts_with("cpu")) return absl::OkStatus();
    const absl::StatusOr<Mapping> mapping = buffer.Map();
    // Since it was opened, the bundle may have moved back to a device that cannot be mapped.
    if (MessageOf(mapping.status()).starts_with("the memory of vulkan:")) return absl::OkStatus();
    RETURN_IF_ERROR(mapping);
    mapped_ = Mapped{*mapping, SeedOf(*bundle) + 1};
    return absl::OkStatus();
  }

  const std::string address_;
  const std::string name_;
  const int index_;
  const int clients_;
  const std::size_t largest_;
  std::mt19937_64 random_;
  std::string label_;  // Of this lease alone.
  int audits_left_ = 0;
  std::optional<Client> client_;
  std::list<Modelled> buffers_;
  std::optional<Mapped> mapped_;
};

}  // namespace
}  // namespace gpumemd

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() != 5) return 2;
  std::ignore = std::signal(SIGTERM, [](int) { gpumemd::stopping = 1; });
  const pid_t parent = ::getppid();
  gpumemd::Actor actor(arguments[0], std::stoi(arguments[1]), std::stoi(arguments[2]),
                       std::stoull(arguments[3]), std::stoull(arguments[4]));
  while (gpumemd::stopping == 0 && ::getppid() == parent) {
    ::alarm(gpumemd::kHangSeconds);
    actor.Step();
  }
}
