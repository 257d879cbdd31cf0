// Loading files: those of this host, or those of a hub, a bucket or a web server.

#include "common/format/file_tree.h"
#include "common/status.h"
#include "server/operations/checkpoint_io.h"
#include "server/operations/file_task.h"
#include "server/operations/load_source.h"
#include "server/peers/arrival.h"
#include "server/persistence/encoding.h"
#include "server/sources/remote_tree.h"
#include "server/sources/sha.h"

namespace gpumemd::server {
namespace {

using format::Stamps;

struct OpenFiles {
  std::shared_ptr<const format::Checkpoint> checkpoint;
  Stamps stamps = Stamps::kUnreliable;
};

// Daemons with the same fingerprint make the same image, whatever their releases, and so can share
// it.
std::string PortableFingerprint(const format::Checkpoint& checkpoint) {
  Encoder write(checkpoint.fingerprint());
  for (const auto& [name, layout] : checkpoint.tensors())
    write(name, layout.begin_byte(), layout.end_byte());
  return Sha256Hex(write.Take());
}

class CheckpointSource final : public LoadSource {
 public:
  CheckpointSource(LoadJob& job, const Device& device)
      : job_(job), caller_(job.caller), device_(device) {}

  absl::Status Open(const std::optional<SourceUrl>& url) {
    if (url) {
      session_ = std::make_shared<HttpSession>(
          caller_.engine().peers().retry_policy(),
          caller_.lease().tenant().transferred(Transfer::kFromSource));
    }
    const auto opened = std::make_shared<OpenFiles>();
    const auto open = [opened, url, session = session_, roots = job_.params.model_roots,
                       path = job_.params.path](Interrupt) mutable -> absl::Status {
      std::optional<format::Entry> remote;
      if (url) {
        ASSIGN_OR_RETURN(remote, FindRemote(session, *url, roots));
      }
      std::erase_if(roots, IsUrl);
      ASSIGN_OR_RETURN(auto checkpoint,
                       remote ? format::Checkpoint::Open(*remote)
                              : format::Checkpoint::Open(format::FileTree::Beneath(roots), path));
      opened->stamps = checkpoint.ExamineStamps();
      opened->checkpoint = std::make_shared<const format::Checkpoint>(std::move(checkpoint));
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(RunFileTask(caller_, open, interrupt_));
    files_ = *opened;
    const format::Checkpoint& checkpoint = *files_.checkpoint;
    fingerprint_ = url ? PortableFingerprint(checkpoint) : checkpoint.fingerprint();
    job_.progress.total_bytes = checkpoint.image_bytes();

    manifest_.metadata = job_.params.metadata;
    manifest_.metadata.insert(checkpoint.metadata().begin(), checkpoint.metadata().end());
    manifest_.tensors.reserve(checkpoint.tensors().size());
    for (const auto& [name, layout] : checkpoint.tensors()) {
      manifest_.tensors.push_back({name, 0, TensorLayout(layout)});
    }
    return ValidateManifest(manifest_, caller_.engine().limits());
  }

  const Metadata& metadata() const override { return manifest_.metadata; }
  std::string fingerprint() const override { return fingerprint_; }
  bool reliable() const override { return files_.stamps == Stamps::kReliable; }

  bool IsPlacedAlike(const Bundle& bundle) const override {
    return !bundle.homes.empty() && &bundle.footprint->storages.front().pool->device() == &device_;
  }

  absl::StatusOr<bool> HasTheBytes(const Bundle& bundle) override {
    std::vector<Manifest::Tensor> tensors;
    format::FileContents files;
    for (const Manifest::Tensor& tensor : bundle.manifest->tensors) {
      if (tensor.is_file) {
        const std::byte* bytes =
            bundle.buffers[tensor.buffer].address().host() + tensor.layout.begin_byte();
        files[tensor.name].assign(reinterpret_cast<const char*>(bytes), tensor.layout.size_bytes());
      } else {
        tensors.push_back(tensor);
      }
    }
    RETURN_IF_ERROR(ReadSideFiles());
    if (tensors != manifest_.tensors || files != *side_files_) return false;
    return EqualsMemory(caller_, PassOver(bundle.buffers.front()), interrupt_);
  }

  absl::StatusOr<Bundle> Read() override {
    RETURN_IF_ERROR(ReadSideFiles());
    ASSIGN_OR_RETURN(const View image, job_.WhileWaiting([&] {
      return caller_.NewStorage(job_.progress.total_bytes, device_.info().id, {.for_bundle = true});
    }));
    std::vector buffers = {image};
    if (!side_files_->empty()) {
      ASSIGN_OR_RETURN(View files, StoreSideFiles());
      buffers.push_back(std::move(files));
    }
    Bundle bundle{.manifest = std::make_shared<Manifest>(std::move(manifest_))};
    bundle.SetBuffers(buffers);
    RETURN_IF_ERROR(Fill(bundle, image));
    const absl::Status checked = Check(image);
    if (has_peers_bytes_ && ReasonOf(checked) == Reason::kBadFile) {
      return Error(Reason::kUnreachable, "wrong bytes from a peer: {}", MessageOf(checked));
    }
    RETURN_IF_ERROR(checked);
    RETURN_IF_ERROR(image.storage()->Seal());
    return bundle;
  }

  void NoteCommitted() override {
    if (arrival_) arrival_->Complete();
  }

 private:
  absl::Status ReadSideFiles() {
    const auto read = [checkpoint = files_.checkpoint,
                       out = side_files_](Interrupt) -> absl::Status {
      ASSIGN_OR_RETURN(*out, checkpoint->ReadSideFiles());
      return absl::OkStatus();
    };
    return RunFileTask(caller_, read, interrupt_);
  }

  // Puts the side files in host memory, as the manifest's second buffer.
  absl::StatusOr<View> StoreSideFiles() {
    std::string joined;
    for (const auto& [path, bytes] : *side_files_) {
      ASSIGN_OR_RETURN(TensorLayout layout,
                       TensorLayout::Make(Dtype::kU8, {std::ssize(bytes)}, {}, joined.size()));
      manifest_.tensors.push_back({path, 1, std::move(layout), /*is_file=*/true});
      joined += bytes;
    }
    RETURN_IF_ERROR(ValidateManifest(manifest_, caller_.engine().limits()));
    ASSIGN_OR_RETURN(View files, job_.WhileWaiting([&] {
      return caller_.NewStorage(joined.size(), "cpu", {.for_bundle = true});
    }));
    RETURN_IF_ERROR(Await(files.storage()->zeroed(), interrupt_));
    std::ranges::copy(std::as_bytes(std::span(joined)), files.address().host());
    RETURN_IF_ERROR(files.storage()->Seal());
    return files;
  }

  // Fills the image from other daemons as far as they have it, and from the files for the rest.
  absl::Status Fill(const Bundle& bundle, const View& image) {
    CheckpointPass pass = PassOver(image);
    Peers& peers = caller_.engine().peers();
    if (session_ && reliable() && !peers.options().fleet.empty() &&
        job_.fleet_attempts_left-- > 0) {
      RETURN_IF_ERROR(Await(image.storage()->zeroed(), interrupt_));
      ASSIGN_OR_RETURN(
          arrival_,
          Arrival::Begin(peers, {job_.key, fingerprint_, bundle, image.size(), *job_.done},
                         interrupt_));
      RETURN_IF_ERROR(arrival_->TakeFromFleet(interrupt_));
      has_peers_bytes_ = *job_.done > 0;
      pass.ranges = arrival_->MissingRanges();
      pass.on_filled = arrival_->FillObserver();
    }
    return ReadIntoMemory(caller_, pass, interrupt_);
  }

  absl::Status Check(const View& image) {
    if (session_)
      return VerifyChecksums(caller_, {files_.checkpoint, image, {}, nullptr, session_},
                             interrupt_);
    if (files_.stamps != Stamps::kOpenForWriting) return absl::OkStatus();
    ASSIGN_OR_RETURN(const bool same, EqualsMemory(caller_, PassOver(image), interrupt_));
    return same ? OkStatus() : format::AboutPath(job_.params.path, format::ChangedWhileRead());
  }

  // A pass over all of `memory`. Resets the load's progress.
  CheckpointPass PassOver(const View& memory) {
    *job_.done = 0;
    return {files_.checkpoint, memory, {{0, memory.size()}}, job_.done, session_};
  }

  absl::Status Interrupted() const {
    absl::Status status = caller_.interrupt()();
    if (session_) session_->Cancel(status);
    return status;
  }

  LoadJob& job_;
  Caller& caller_;
  const Device& device_;
  const std::function<absl::Status()> interrupt_ = [this] { return Interrupted(); };

  std::shared_ptr<HttpSession> session_;  // Null for files of this host.
  OpenFiles files_;
  std::string fingerprint_;
  Manifest manifest_;  // Until Read takes it.
  const std::shared_ptr<format::FileContents> side_files_ =
      std::make_shared<format::FileContents>();
  std::unique_ptr<Arrival> arrival_;
  bool has_peers_bytes_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<LoadSource>> OpenCheckpoint(LoadJob& job,
                                                           const std::optional<SourceUrl>& url) {
  ASSIGN_OR_RETURN(const Device* device, job.caller.engine().pools().FindDevice(job.params.device));
  auto source = std::make_unique<CheckpointSource>(job, *device);
  RETURN_IF_ERROR(source->Open(url));
  return source;
}

}  // namespace gpumemd::server
