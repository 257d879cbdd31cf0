#include "server/operations/followers.h"

#include <algorithm>

#include "common/status.h"
#include "server/log/log.h"
#include "server/operations/load_source.h"

namespace gpumemd::server {

// What a follower knows of its origin.
struct Followers::Seen {
  std::string source;
  std::unique_ptr<PeerLink> link = nullptr;
  std::uint64_t version = kAbsent;  // The origin's version that was copied last.
};

absl::Status Followers::Start() {
  const auto follows = [](const Bundle& bundle) { return bundle.info.follows; };
  for (const BundleTable::Key& key : engine_.bundles().KeysWhere(follows)) {
    engine_.background_loads().NoteFollowing(key);
  }
  ASSIGN_OR_RETURN(supervisor_, StartThread(std::bind_front(&Followers::Supervise, this)));
  return absl::OkStatus();
}

void Followers::Supervise(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    const BackgroundLoads::Keys keys = engine_.background_loads().TakeFollowing(stop);
    const std::lock_guard lock(mutex_);
    std::erase_if(followers_, [](const auto& entry) { return entry.second.ended; });
    for (const BundleTable::Key& key : keys) {
      Follower& follower = followers_[key];
      follower.renewed = true;
      if (follower.thread.joinable()) continue;
      auto thread = StartThread(
          [this, key, &follower, stop](const std::stop_token&) { Follow(key, follower, stop); });
      if (thread.ok()) {
        follower.thread = *std::move(thread);
      } else {
        Log(Level::kError, "{} cannot follow: {}", Quote(key.name), MessageOf(thread.status()));
        engine_.background_loads().SetFailing(key, true);
      }
    }
  }
}

void Followers::Follow(const BundleTable::Key& key, Follower& self, const std::stop_token& stop) {
  const auto current_source = [&] {
    const auto bundle = engine_.bundles().Get(key);
    return bundle.ok() && (*bundle)->info.follows ? (*bundle)->info.source_path : "";
  };
  Seen seen;
  const auto interrupt = [&]() -> absl::Status {
    if (stop.stop_requested()) return Error(Reason::kShuttingDown, "the daemon is shutting down");
    if (current_source() != seen.source) return Error(Reason::kAbandoned, "it no longer follows");
    return engine_.status();
  };
  const std::chrono::milliseconds timeout = engine_.peers().options().timeout;
  std::chrono::milliseconds pause{};
  std::string last_failure;
  while (!stop.stop_requested() && engine_.status().ok()) {
    if (const std::string source = current_source(); source != seen.source) seen = {source};
    if (seen.source.empty()) {
      const std::lock_guard lock(mutex_);
      if (std::exchange(self.renewed, false)) continue;
      engine_.background_loads().SetFailing(key, false);
      self.ended = true;
      Log(Level::kInfo, "{} of tenant {} no longer follows: it was removed or replaced here",
          Quote(key.name), Quote(key.tenant));
      return;
    }
    const absl::Status status = Step(key, seen, interrupt);
    if (!interrupt().ok()) continue;
    engine_.background_loads().SetFailing(key, !status.ok());
    if (!status.ok() && MessageOf(status) != last_failure) {
      Log(Level::kWarning, "{} of tenant {} cannot follow for now: {}", Quote(key.name),
          Quote(key.tenant), MessageOf(status));
    }
    last_failure = MessageOf(status);
    pause = status.ok() ? pause.zero() : std::clamp(2 * pause, timeout / 100, timeout / 6);
    if (!status.ok()) seen.link = nullptr;
    Sleep(pause, interrupt).IgnoreError();
  }
}

absl::Status Followers::Step(const BundleTable::Key& key, Seen& seen, Interrupt interrupt) {
  const std::optional<DeclaredModel> model = engine_.declared_models().Find(key);
  LoadParams params{.name = key.name,
                    .path = seen.source,
                    .model_roots = model && model->source == seen.source ? model->model_roots
                                                                         : roots_of_(key.tenant),
                    .follow = LoadParams::Follow::kContinue,
                    .if_demoted = LoadParams::IfDemoted::kLeave};
  ASSIGN_OR_RETURN(const SourceUrl url, SourceUrl::Parse(seen.source));
  RETURN_IF_ERROR(url.ExpectBeneath(params.model_roots));
  if (!seen.link) {
    ASSIGN_OR_RETURN(const PeerAddress origin, PeerAddressOf(url));
    ASSIGN_OR_RETURN(seen.link, engine_.peers().Dial(origin, key.tenant));
  }
  ASSIGN_OR_RETURN(const std::uint64_t version,
                   seen.link->AwaitVersion(url.path, seen.version, interrupt));
  // The pause is for a server that did not wait.
  if (version == seen.version) return Sleep(std::chrono::milliseconds(10), interrupt);
  ASSIGN_OR_RETURN(BundleTable::Entry current, engine_.bundles().Get(key));
  params.expected_version = current->info.version;
  params.metadata = current->AddedMetadata();
  params.device = std::exchange(current, nullptr)->OnlyDevice();
  RETURN_IF_ERROR(LoadAsDaemon(engine_, key.tenant, params, interrupt));
  seen.version = version;
  return absl::OkStatus();
}

}  // namespace gpumemd::server
