#include "server/operations/load.h"

#include "absl/cleanup/cleanup.h"
#include "common/format/file.h"
#include "common/format/file_tree.h"
#include "common/status.h"
#include "server/log/log.h"
#include "server/operations/checkpoint_io.h"
#include "server/operations/file_task.h"

namespace gpumemd::server {
namespace {

using format::Stamps;

constexpr std::chrono::milliseconds kProgressInterval(100);
// Ends a bundle's fingerprint if no write to its files can have gone unstamped. Without it, only
// their bytes tell whether they have changed.
constexpr std::string_view kReliableMark = "!";

struct OpenFiles {
  std::shared_ptr<const format::Checkpoint> checkpoint;
  Stamps stamps = Stamps::kUnreliable;
};

// One Load call.
class Loader {
 public:
  Loader(Caller& caller, const LoadOrder& order, LoadObserver observer)
      : caller_(caller),
        bundles_(caller.engine().bundles()),
        order_(order),
        key_(caller.KeyOf(order.name)),
        observer_(observer) {}

  absl::StatusOr<Loaded> Run() {
    RETURN_IF_ERROR(ValidateBundleName(order_.name));
    ASSIGN_OR_RETURN(const Device* device, caller_.engine().pools().FindDevice(order_.device));
    // The files are opened only in turn, as they may change during the wait.
    ASSIGN_OR_RETURN(const auto turn, bundles_.LockName(key_, interrupt_));
    progress_.waiting = false;
    RETURN_IF_ERROR(bundles_.Expect(key_, order_.expected_version));
    RETURN_IF_ERROR(Open());
    ASSIGN_OR_RETURN(Manifest manifest, MakeManifest());

    if (!order_.force) {
      ASSIGN_OR_RETURN(auto current, FindLoaded(manifest, *device));
      if (current) return Loaded{*std::move(current), progress_.total_bytes, /*reused=*/true};
    }

    RETURN_IF_ERROR(ReadSideFiles());
    std::vector<View> buffers;
    ASSIGN_OR_RETURN(View image, Read(*device));
    buffers.push_back(std::move(image));
    if (!side_files_->empty()) {
      ASSIGN_OR_RETURN(View files, StoreSideFiles(manifest));
      buffers.push_back(std::move(files));
    }
    ASSIGN_OR_RETURN(BundleInfo info, Commit(std::move(manifest), buffers));
    caller_.engine().write_behind().Add(key_);
    Log(Level::kInfo, "loaded {} of tenant {} from {}: {}", Quote(key_.name), Quote(key_.tenant),
        Quote(order_.path), FormatSize(progress_.total_bytes));
    return Loaded{std::move(info), progress_.total_bytes};
  }

 private:
  absl::StatusOr<BundleInfo> Commit(Manifest manifest, const std::vector<View>& buffers) {
    if (lost_version_ != kAbsent) {
      const auto restore = [&](Bundle& bundle) {
        if (bundle.resident() || bundle.host) return absl::OkStatus();
        bundle.SetBuffers(buffers);
        bundle.disk = nullptr;
        return absl::OkStatus();
      };
      ASSIGN_OR_RETURN(const auto restored, bundles_.Update(key_, lost_version_, restore));
      return restored->CurrentInfo();
    }
    Bundle bundle{.info = {.source_path = order_.path},
                  .manifest = std::make_shared<Manifest>(std::move(manifest)),
                  .fingerprint = Fingerprint(files_.stamps)};
    bundle.SetBuffers(buffers);
    return bundles_.Put(key_, std::move(bundle), order_.expected_version);
  }

  absl::Status Open() {
    const auto opened = std::make_shared<OpenFiles>();
    const auto open = [opened, roots = order_.model_roots,
                       path = order_.path](Interrupt) -> absl::Status {
      ASSIGN_OR_RETURN(auto checkpoint,
                       format::Checkpoint::Open(format::FileTree::Beneath(roots), path));
      opened->stamps = checkpoint.ExamineStamps();
      opened->checkpoint = std::make_shared<const format::Checkpoint>(std::move(checkpoint));
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(RunFileTask(caller_, open, interrupt_));
    files_ = *opened;
    progress_.total_bytes = files_.checkpoint->image_bytes();
    return absl::OkStatus();
  }

  absl::Status ReadSideFiles() {
    const auto read = [checkpoint = files_.checkpoint,
                       out = side_files_](Interrupt) -> absl::Status {
      ASSIGN_OR_RETURN(*out, checkpoint->ReadSideFiles());
      return absl::OkStatus();
    };
    return RunFileTask(caller_, read, interrupt_);
  }

  // Puts them in host memory, as the manifest's second buffer.
  absl::StatusOr<View> StoreSideFiles(Manifest& manifest) {
    std::string joined;
    for (const auto& [path, bytes] : *side_files_) {
      ASSIGN_OR_RETURN(TensorLayout layout,
                       TensorLayout::Make(Dtype::kU8, {std::ssize(bytes)}, {}, joined.size()));
      manifest.tensors.push_back({path, 1, std::move(layout), /*is_file=*/true});
      joined += bytes;
    }
    RETURN_IF_ERROR(ValidateManifest(manifest, caller_.engine().limits()));
    ASSIGN_OR_RETURN(View files, caller_.NewStorage(joined.size(), "cpu", {.for_bundle = true}));
    RETURN_IF_ERROR(Await(files.storage()->zeroed(), interrupt_));
    std::ranges::copy(std::as_bytes(std::span(joined)), files.data());
    RETURN_IF_ERROR(files.storage()->Seal());
    return files;
  }

  // Whether `bundle` has the tensors of `manifest`, and the files that are beside them now.
  absl::StatusOr<bool> HasLayoutAndFiles(const Bundle& bundle, const Manifest& manifest) {
    std::vector<Manifest::Tensor> tensors;
    format::FileContents files;
    for (const Manifest::Tensor& tensor : bundle.manifest->tensors) {
      if (tensor.is_file) {
        const std::byte* bytes = bundle.buffers[tensor.buffer].data() + tensor.layout.begin_byte();
        files[tensor.name].assign(reinterpret_cast<const char*>(bytes), tensor.layout.size_bytes());
      } else {
        tensors.push_back(tensor);
      }
    }
    RETURN_IF_ERROR(ReadSideFiles());
    return tensors == manifest.tensors && files == *side_files_;
  }

  absl::StatusOr<Manifest> MakeManifest() const {
    const format::Checkpoint& checkpoint = *files_.checkpoint;
    Manifest manifest{.metadata = order_.metadata};
    manifest.metadata.insert(checkpoint.metadata().begin(), checkpoint.metadata().end());
    manifest.tensors.reserve(checkpoint.tensors().size());
    for (const auto& [name, layout] : checkpoint.tensors()) {
      manifest.tensors.push_back({name, 0, TensorLayout(layout)});
    }
    RETURN_IF_ERROR(ValidateManifest(manifest, caller_.engine().limits()));
    return manifest;
  }

  std::string Fingerprint(Stamps stamps) const {
    return fmt::format("{}{}", files_.checkpoint->fingerprint(),
                       stamps == Stamps::kReliable ? kReliableMark : "");
  }

  // The current version, if it is what this load would make. If it would be, but has lost its
  // bytes, sets `lost_version_`.
  absl::StatusOr<std::optional<BundleInfo>> FindLoaded(const Manifest& manifest,
                                                       const Device& device) {
    using enum LoadOrder::IfDemoted;
    BundleTable::Entry bundle = bundles_.Get(key_, order_.expected_version).value_or(nullptr);
    if (!bundle || bundle->manifest->metadata != manifest.metadata ||
        (bundle->info.moved && order_.if_demoted != kReadAgain) || bundle->homes.empty() ||
        &bundle->footprint->storages.front().pool->device() != &device) {
      return std::nullopt;
    }
    const bool reliable = bundle->fingerprint == Fingerprint(Stamps::kReliable);
    if (!reliable && bundle->fingerprint != Fingerprint(Stamps::kUnreliable)) return std::nullopt;
    if (reliable && (bundle->resident() || order_.if_demoted == kLeave)) {
      if (order_.if_demoted == kWake) bundle->activity->Touch(Activity::Clock::now());
      return bundle->CurrentInfo();
    }

    const std::uint64_t version = std::exchange(bundle, nullptr)->info.version;
    const auto mode =
        order_.if_demoted == kReadAgain ? Waker::Mode::kResidentOnly : Waker::Mode::kAtOnce;
    const auto current = WhileWaiting(
        [&] { return caller_.engine().waker().Wake({key_.tenant}, key_.name, mode, interrupt_); });
    if (const Reason reason = ReasonOf(current.status());
        reason == Reason::kBadFile || reason == Reason::kBusy || reason == Reason::kUnknownBundle) {
      if (reliable && reason != Reason::kUnknownBundle) lost_version_ = version;
      return std::nullopt;
    }
    RETURN_IF_ERROR(current);
    if (current->bundle->info.version != version) return std::nullopt;
    ASSIGN_OR_RETURN(const bool same, reliable ? true : HasTheBytes(*current->bundle, manifest));
    return same ? std::optional(current->bundle->CurrentInfo()) : std::nullopt;
  }

  // For what makes no progress of the load's own.
  template <typename Work>
  std::invoke_result_t<Work> WhileWaiting(Work work) {
    progress_.waiting = true;
    const absl::Cleanup done = [this] { progress_.waiting = false; };
    return work();
  }

  // For a resident bundle of files whose stamps do not tell whether they have changed.
  absl::StatusOr<bool> HasTheBytes(const Bundle& bundle, const Manifest& manifest) {
    ASSIGN_OR_RETURN(const bool alike, HasLayoutAndFiles(bundle, manifest));
    if (!alike) return false;
    ASSIGN_OR_RETURN(const bool same,
                     EqualsMemory(caller_, PassOver(bundle.buffers.front()), interrupt_));
    if (same && files_.stamps == Stamps::kReliable) {
      const auto mark = [this](Bundle& checked) {
        checked.fingerprint = Fingerprint(Stamps::kReliable);
        return absl::OkStatus();
      };
      bundles_.Update(key_, bundle.info.version, mark).IgnoreError();  // It only saves time.
    }
    return same;
  }

  absl::StatusOr<View> Read(const Device& device) {
    RETURN_IF_ERROR(Report());
    ASSIGN_OR_RETURN(View image, WhileWaiting([&] {
                       return Caller(caller_.engine(), caller_.lease(), interrupt_)
                           .NewStorage(progress_.total_bytes, device.info().id,
                                       {.for_bundle = true});
                     }));
    RETURN_IF_ERROR(ReadIntoMemory(caller_, PassOver(image), interrupt_));
    if (files_.stamps == Stamps::kOpenForWriting) {
      ASSIGN_OR_RETURN(const bool same, EqualsMemory(caller_, PassOver(image), interrupt_));
      if (!same) {
        return format::AboutPath(
            order_.path, Error(Reason::kBadFile,
                               "it changed while it was read; load it again once it is complete"));
      }
    }
    RETURN_IF_ERROR(image.storage()->Seal());
    RETURN_IF_ERROR(caller_.interrupt()());
    return image;
  }

  // Starts the progress again.
  CheckpointPass PassOver(const View& memory) {
    *done_ = 0;
    return {files_.checkpoint, memory, done_};
  }

  absl::Status Report() {
    report_due_ = std::chrono::steady_clock::now() + kProgressInterval;
    progress_.done_bytes = *done_;
    return observer_(progress_);
  }

  absl::Status ReportIfDue() {
    RETURN_IF_ERROR(caller_.interrupt()());
    return std::chrono::steady_clock::now() < report_due_ ? absl::OkStatus() : Report();
  }

  Caller& caller_;
  BundleTable& bundles_;
  const LoadOrder& order_;
  const BundleTable::Key key_;
  const LoadObserver observer_;
  const std::function<absl::Status()> interrupt_ = [this] { return ReportIfDue(); };

  OpenFiles files_;
  std::uint64_t lost_version_ = kAbsent;
  const std::shared_ptr<format::FileContents> side_files_ =
      std::make_shared<format::FileContents>();
  const std::shared_ptr<ByteCounter> done_ = std::make_shared<ByteCounter>(0);
  LoadProgress progress_{.waiting = true};
  std::chrono::steady_clock::time_point report_due_ =
      std::chrono::steady_clock::now() + kProgressInterval;
};

}  // namespace

absl::StatusOr<Loaded> Load(Caller& caller, const LoadOrder& order, LoadObserver observer) {
  return Loader(caller, order, observer).Run();
}

absl::Status LoadAsDaemon(Engine& engine, const std::string& tenant, const LoadOrder& order,
                          Interrupt interrupt) {
  ASSIGN_OR_RETURN(const auto lease, engine.leases().Open({.tenant = tenant, .label = "gpumemd"}));
  lease->Hold();
  const absl::Cleanup end = [&] { engine.leases().End(lease, "its load has ended"); };
  Caller caller(engine, *lease, interrupt);
  return Load(caller, order, [](const LoadProgress&) { return absl::OkStatus(); }).status();
}

}  // namespace gpumemd::server
