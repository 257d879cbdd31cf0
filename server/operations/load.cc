#include "server/operations/load.h"

#include "common/format/file.h"
#include "common/format/file_tree.h"
#include "common/status.h"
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

    if (const auto current = bundles_.Get(key_, order_.expected_version);
        current.ok() && !order_.force) {
      ASSIGN_OR_RETURN(const bool same, IsLoaded(**current, manifest, *device));
      if (same) return Loaded{(*current)->CurrentInfo(), progress_.total_bytes, /*reused=*/true};
    }

    RETURN_IF_ERROR(ReadSideFiles());
    std::vector<View> buffers;
    ASSIGN_OR_RETURN(View image, Read(*device));
    buffers.push_back(std::move(image));
    if (!side_files_->empty()) {
      ASSIGN_OR_RETURN(View files, StoreSideFiles(manifest));
      buffers.push_back(std::move(files));
    }
    Bundle bundle{.info = {.source_path = order_.path},
                  .manifest = std::make_shared<Manifest>(std::move(manifest)),
                  .fingerprint = Fingerprint(files_.stamps)};
    bundle.SetBuffers(buffers);
    ASSIGN_OR_RETURN(BundleInfo info,
                     bundles_.Put(key_, std::move(bundle), order_.expected_version));
    return Loaded{std::move(info), progress_.total_bytes};
  }

 private:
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

  // Whether `bundle` is what this load would make.
  absl::StatusOr<bool> IsLoaded(const Bundle& bundle, const Manifest& manifest,
                                const Device& device) {
    if (bundle.manifest->metadata != manifest.metadata || bundle.info.moved ||
        bundle.buffers.empty() || &bundle.buffers.front().device() != &device) {
      return false;
    }
    if (bundle.fingerprint == Fingerprint(Stamps::kReliable)) return true;
    if (bundle.fingerprint != Fingerprint(Stamps::kUnreliable)) return false;
    ASSIGN_OR_RETURN(const bool alike, HasLayoutAndFiles(bundle, manifest));
    if (!alike) return false;
    ASSIGN_OR_RETURN(const bool same,
                     EqualsMemory(caller_, PassOver(bundle.buffers.front()), interrupt_));
    if (same && files_.stamps == Stamps::kReliable) {
      Bundle checked = bundle;
      checked.fingerprint = Fingerprint(Stamps::kReliable);
      bundles_.Replace(key_, std::move(checked))
          .IgnoreError();  // It only saves the next load time.
    }
    return same;
  }

  absl::StatusOr<View> Read(const Device& device) {
    RETURN_IF_ERROR(Report());
    ASSIGN_OR_RETURN(View image, caller_.NewStorage(progress_.total_bytes, device.info().id,
                                                    {.for_bundle = true}));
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

}  // namespace gpumemd::server
