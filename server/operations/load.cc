#include "server/operations/load.h"

#include "absl/cleanup/cleanup.h"
#include "common/status.h"
#include "server/log/log.h"
#include "server/operations/load_source.h"

namespace gpumemd::server {
namespace {

constexpr std::chrono::milliseconds kProgressInterval(100);
// Each followed name has a thread and a connection.
constexpr std::ptrdiff_t kMaxFollowed = 256;

// One Load call.
class Loader {
 public:
  Loader(Caller& caller, const LoadParams& params, LoadObserver observer)
      : engine_(caller.engine()),
        bundles_(engine_.bundles()),
        params_(params),
        cancelled_(caller.interrupt()),
        observer_(observer),
        job_{Caller(engine_, caller.lease(), interrupt_), params, caller.KeyOf(params.name)} {}

  absl::StatusOr<Loaded> Run() {
    RETURN_IF_ERROR(ValidateBundleName(params_.name));
    RETURN_IF_ERROR(engine_.pools().FindDevice(params_.device));
    if (IsUrl(params_.path)) {
      ASSIGN_OR_RETURN(url_, SourceUrl::Parse(params_.path));
    }
    // The source is opened only once the name is locked, as it may change during the wait.
    ASSIGN_OR_RETURN(const auto name_lock, bundles_.LockName(job_.key, interrupt_));
    job_.progress.waiting = url_.has_value();
    RETURN_IF_ERROR(bundles_.Expect(job_.key, params_.expected_version));
    RETURN_IF_ERROR(CheckFollowing());
    Backoff backoff(engine_.peers().retry_policy());
    while (true) {
      absl::StatusOr<Loaded> loaded = Attempt();
      if (loaded.ok() && follows()) engine_.background_loads().NoteFollowing(job_.key);
      if (loaded.ok()) return loaded;
      RETURN_IF_ERROR(backoff.Pause(loaded.status(), interrupt_));
    }
  }

 private:
  bool follows() const { return params_.follow != LoadParams::Follow::kNo; }
  bool is_of_daemon() const { return url_ && url_->scheme == SourceUrl::Scheme::kDaemon; }

  absl::Status CheckFollowing() const {
    if (!follows()) return absl::OkStatus();
    if (!is_of_daemon())
      return Error(Reason::kInvalidArgument, "only a gpumemd:// URL can be followed");
    const BundleTable::Entry current = bundles_.Get(job_.key).value_or(nullptr);
    const bool is_follower = current && current->info.follows;
    if (params_.follow == LoadParams::Follow::kContinue) {
      if (is_follower && current->info.source_path == params_.path) return absl::OkStatus();
      return Error(Reason::kAbandoned, "it no longer follows");
    }
    const auto following = [](const BundleTable::Entry& bundle) { return bundle->info.follows; };
    if (is_follower ||
        std::ranges::count_if(bundles_.List(job_.key.tenant), following) < kMaxFollowed) {
      return absl::OkStatus();
    }
    return LimitReached("tenant", kMaxFollowed, "names that follow another daemon's");
  }

  absl::StatusOr<Loaded> Attempt() {
    *job_.done = 0;
    lost_version_ = kAbsent;
    ASSIGN_OR_RETURN(const auto source,
                     is_of_daemon() ? OpenPeerBundle(job_, *url_) : OpenCheckpoint(job_, url_));
    const std::uint64_t total = job_.progress.total_bytes;
    if (!params_.force) {
      ASSIGN_OR_RETURN(const std::uint64_t version, FindLoaded(*source));
      if (version != kAbsent) {
        ASSIGN_OR_RETURN(BundleInfo info, Reuse(version, *source));
        return Loaded{std::move(info), total, /*reused=*/true};
      }
    }
    RETURN_IF_ERROR(Report());
    ASSIGN_OR_RETURN(Bundle bundle, source->Read());
    RETURN_IF_ERROR(cancelled_());
    ASSIGN_OR_RETURN(BundleInfo info, Commit(std::move(bundle), *source));
    source->NoteCommitted();
    engine_.write_behind().Add(job_.key);
    Log(Level::kInfo, "loaded {} of tenant {} from {}: {} of tensors, as version {}",
        Quote(params_.name), Quote(job_.key.tenant), Quote(info.source_path), FormatSize(total),
        info.version);
    return Loaded{std::move(info), total};
  }

  void NoteSource(Bundle& bundle, const LoadSource& source) const {
    bundle.info.source_path = ShownSource(params_.path);
    bundle.info.follows = follows();
    bundle.added_keys.clear();
    for (const auto& [key, value] : params_.metadata) bundle.added_keys.push_back(key);
    bundle.fingerprint = source.fingerprint() + std::string(source.reliable() ? kReliableMark : "");
  }

  absl::StatusOr<BundleInfo> Commit(Bundle bundle, const LoadSource& source) {
    if (lost_version_ == kAbsent) {
      NoteSource(bundle, source);
      return engine_.peers().deltas().Put(job_.key, std::move(bundle), params_.expected_version);
    }
    const auto restore = [&](Bundle& lost) {
      NoteSource(lost, source);
      if (lost.resident() || lost.host) return absl::OkStatus();
      lost.SetBuffers(bundle.buffers);
      lost.disk = nullptr;
      return absl::OkStatus();
    };
    ASSIGN_OR_RETURN(const auto restored, bundles_.Update(job_.key, lost_version_, restore));
    return restored->CurrentInfo();
  }

  // Keeps the current version, and updates what it says of its source: the same bytes may have come
  // by another URL, or have just been found to be unchanged.
  absl::StatusOr<BundleInfo> Reuse(std::uint64_t version, const LoadSource& source) {
    ASSIGN_OR_RETURN(BundleTable::Entry bundle, bundles_.Get(job_.key, version));
    const bool is_noted = bundle->info.source_path == ShownSource(params_.path) &&
                          bundle->info.follows == follows() &&
                          bundle->AddedMetadata() == params_.metadata &&
                          (bundle->fingerprint.ends_with(kReliableMark) || !source.reliable());
    if (is_noted) return bundle->CurrentInfo();
    const auto noted = bundles_.Update(job_.key, version, [&](Bundle& current) {
      NoteSource(current, source);
      return absl::OkStatus();
    });
    if (url_) RETURN_IF_ERROR(noted);  // For files here it only saves time.
    return noted.value_or(bundle)->CurrentInfo();
  }

  // The current version if it is what this load would make, or else kAbsent. If it would be, but
  // has lost its bytes, sets `lost_version_`.
  absl::StatusOr<std::uint64_t> FindLoaded(LoadSource& source) {
    using enum LoadParams::IfDemoted;
    BundleTable::Entry bundle = bundles_.Get(job_.key, params_.expected_version).value_or(nullptr);
    if (!bundle || bundle->manifest->metadata != source.metadata()) return kAbsent;
    const bool is_in_place =
        source.IsPlacedAlike(*bundle) && (!bundle->info.moved || params_.if_demoted == kReadAgain);
    if (!is_in_place && params_.follow != LoadParams::Follow::kContinue) return kAbsent;
    const bool reliable = bundle->fingerprint == source.fingerprint() + std::string(kReliableMark);
    if (!reliable && bundle->fingerprint != source.fingerprint()) return kAbsent;
    const std::uint64_t version = bundle->info.version;
    if (reliable && (bundle->resident() || params_.if_demoted == kLeave)) {
      if (params_.if_demoted == kWake) bundle->activity->Touch(Activity::Clock::now());
      return version;
    }

    bundle = nullptr;
    const auto mode =
        params_.if_demoted == kReadAgain ? Waker::Mode::kResidentOnly : Waker::Mode::kAtOnce;
    const auto current = job_.WhileWaiting(
        [&] { return engine_.waker().Wake({job_.key.tenant}, params_.name, mode, interrupt_); });
    if (const Reason reason = ReasonOf(current.status());
        reason == Reason::kBadFile || reason == Reason::kBusy || reason == Reason::kUnknownBundle) {
      if (reliable && reason != Reason::kUnknownBundle) lost_version_ = version;
      return kAbsent;
    }
    RETURN_IF_ERROR(current);
    if (current->bundle->info.version != version) return kAbsent;
    ASSIGN_OR_RETURN(const bool same, reliable ? true : source.HasTheBytes(*current->bundle));
    return same ? version : kAbsent;
  }

  absl::Status Report() {
    report_due_ = std::chrono::steady_clock::now() + kProgressInterval;
    job_.progress.done_bytes = *job_.done;
    return observer_(job_.progress);
  }

  absl::Status ReportIfDue() {
    RETURN_IF_ERROR(cancelled_());
    return std::chrono::steady_clock::now() < report_due_ ? absl::OkStatus() : Report();
  }

  Engine& engine_;
  BundleTable& bundles_;
  const LoadParams& params_;
  const Interrupt cancelled_;
  const LoadObserver observer_;
  const std::function<absl::Status()> interrupt_ = [this] { return ReportIfDue(); };

  LoadJob job_;
  std::optional<SourceUrl> url_;
  std::uint64_t lost_version_ = kAbsent;
  std::chrono::steady_clock::time_point report_due_ =
      std::chrono::steady_clock::now() + kProgressInterval;
};

}  // namespace

absl::StatusOr<Loaded> Load(Caller& caller, const LoadParams& params, LoadObserver observer) {
  return Loader(caller, params, observer).Run();
}

absl::Status LoadAsDaemon(Engine& engine, const std::string& tenant, const LoadParams& params,
                          Interrupt interrupt) {
  ASSIGN_OR_RETURN(const auto lease, engine.leases().Open({.tenant = tenant, .label = "gpumemd"}));
  lease->Hold();
  const absl::Cleanup end = [&] { engine.leases().End(lease, "its load has ended"); };
  Caller caller(engine, *lease, interrupt);
  return Load(caller, params, [](const LoadProgress&) { return absl::OkStatus(); }).status();
}

}  // namespace gpumemd::server
