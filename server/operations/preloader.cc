#include "server/operations/preloader.h"

#include "common/status.h"
#include "server/log/log.h"
#include "server/operations/residency.h"
#include "server/sources/url.h"

namespace gpumemd::server {
namespace {

DeclaredModel TakeFirst(std::deque<DeclaredModel>& models) {
  DeclaredModel first = std::move(models.front());
  models.pop_front();
  return first;
}

}  // namespace

absl::Status Preloader::Start() {
  ASSIGN_OR_RETURN(thread_, StartThread(std::bind_front(&Preloader::Run, this)));
  return absl::OkStatus();
}

absl::Status Preloader::Declare(std::vector<DeclaredModel> models) {
  for (const DeclaredModel& model : models) {
    RETURN_IF_ERROR(Annotate(engine_.pools().FindDevice(model.device).status(),
                             "model " + Quote(model.key.name)));
  }
  const std::lock_guard lock(mutex_);
  pending_.assign(models.begin(), models.end());
  failed_.clear();
  std::ranges::move(engine_.declared_models().Replace(std::move(models)),
                    std::back_inserter(replaced_));
  declared_.notify_one();
  return absl::OkStatus();
}

void Preloader::Run(const std::stop_token& stop) {
  const auto interrupt = [&]() -> absl::Status {
    if (stop.stop_requested()) return Error(Reason::kShuttingDown, "the daemon is shutting down");
    return engine_.status();
  };
  WakeLocked(interrupt);
  std::unique_lock lock(mutex_);
  const auto has_work = [this] { return !replaced_.empty() || !pending_.empty(); };
  while (interrupt().ok()) {
    // A failed model's volume may be mounted later, its server down, or its GPU full for now.
    if (!declared_.wait_for(lock, stop, engine_.peers().options().timeout, has_work)) {
      pending_.swap(failed_);
      continue;
    }
    const bool retires = !replaced_.empty();
    const DeclaredModel model = TakeFirst(retires ? replaced_ : pending_);
    lock.unlock();
    if (retires) Retire(model);
    const absl::Status status = retires ? absl::OkStatus() : Apply(model, interrupt);
    if (!status.ok() && interrupt().ok()) WriteLog(Level::kError, MessageOf(status));
    engine_.background_loads().SetFailing(model.key, !status.ok());
    lock.lock();
    if (!status.ok()) failed_.push_back(model);
  }
}

void Preloader::WakeLocked(Interrupt interrupt) {
  const auto is_locked_on_disk = [](const Bundle& bundle) {
    return bundle.info.locked && bundle.tier() == Tier::kDisk;
  };
  for (const auto& [tenant, name] : engine_.bundles().KeysWhere(is_locked_on_disk)) {
    const auto woken = engine_.waker().Wake({tenant}, name, Waker::Mode::kAtOnce, interrupt);
    if (!woken.ok() && interrupt().ok()) WriteLog(Level::kError, MessageOf(woken.status()));
  }
}

void Preloader::Retire(const DeclaredModel& old) {
  const std::optional<DeclaredModel> now = engine_.declared_models().Find(old.key);
  if (now != old) std::erase(applied_, old);
  const auto bundle = engine_.bundles().Get(old.key);
  if (!bundle.ok()) return;
  absl::Status status;
  if (!now && (*bundle)->info.source_path == ShownSource(old.source)) {
    status = Unpublish(engine_, old.key, (*bundle)->info.version).status();
  } else if (old.load == DeclaredModel::Load::kLocked && (!now || now->load != old.load)) {
    status = SetLocked(engine_, old.key, false).status();
  }
  if (!status.ok()) Log(Level::kError, "model {}: {}", Quote(old.key.name), MessageOf(status));
}

absl::Status Preloader::Apply(const DeclaredModel& declared, Interrupt interrupt) {
  // A retry may come after a reload.
  const std::optional<DeclaredModel> model = engine_.declared_models().Find(declared.key);
  if (!model) return absl::OkStatus();
  const bool on_open = model->load == DeclaredModel::Load::kOnOpen;
  if (const auto bundle = engine_.bundles().Get(model->key); !bundle.ok()) {
    if (on_open) return absl::OkStatus();
  } else if ((*bundle)->info.source_path.empty()) {
    Log(Level::kWarning, "not loading the declared model {}: a client has published that name",
        Quote(model->key.name));
    return absl::OkStatus();
  }
  // A reload that is meant for certificates must not bring back what has been evicted since.
  const bool is_new = std::ranges::count(applied_, *model) == 0;
  const bool wake = model->load == DeclaredModel::Load::kLocked || (is_new && !on_open);
  RETURN_IF_ERROR(LoadDeclared(engine_, *model, wake, interrupt));
  if (is_new) applied_.push_back(*model);
  return absl::OkStatus();
}

}  // namespace gpumemd::server
