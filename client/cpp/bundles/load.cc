#include <grpcpp/impl/codegen/proto_utils.h>

#include "client/cpp/bundles/manifest.h"
#include "client/cpp/session/transport.h"
#include "client/cpp/transfer/transfer.h"
#include "common/base/executor.h"
#include "common/base/sleep.h"
#include "common/format/checkpoint.h"
#include "common/format/file_tree.h"
#include "common/wire/messages.h"

namespace gpumemd {
namespace {

using internal::Connection;

// Requests a stop when the caller does, or when it is not fed for `limit`.
class Watchdog {
 public:
  explicit Watchdog(const std::stop_token& caller)
      : forward_(caller, [this] { stop_.request_stop(); }) {}

  absl::Status Start(std::chrono::milliseconds limit) {
    const auto watch = [this, limit](const std::stop_token& done) { Watch(limit, done); };
    ASSIGN_OR_RETURN(thread_, StartThread(watch));
    return absl::OkStatus();
  }

  std::stop_token token() const { return stop_.get_token(); }
  bool starved() const { return starved_; }
  void Feed() { fed_ = Clock::now(); }

 private:
  using Clock = std::chrono::steady_clock;

  void Watch(std::chrono::milliseconds limit, const std::stop_token& done) {
    while (!starved_ && SleepUnlessStopped(std::chrono::milliseconds(50), done)) {
      starved_ = std::chrono::floor<std::chrono::milliseconds>(Clock::now() - fed_.load()) > limit;
    }
    if (starved_) stop_.request_stop();
  }

  std::stop_source stop_;
  std::atomic<Clock::time_point> fed_ = Clock::now();
  std::atomic<bool> starved_ = false;
  std::stop_callback<std::function<void()>> forward_;
  std::jthread thread_;
};

absl::Status Stopped(std::string_view name) {
  return Error(Reason::kCancelled, "the load of {} was stopped", Quote(name));
}

absl::StatusOr<LoadResult> LoadInDaemon(Connection& connection, std::string_view name,
                                        std::string_view path, const LoadOptions& options) {
  RETURN_IF_ERROR(ExpectUtf8("the path", path));
  v1::LoadRequest request;
  request.set_name(std::string(name));
  request.set_path(std::string(path));
  request.set_device(options.device);
  if (options.expected_version) request.set_expected_version(*options.expected_version);
  request.mutable_metadata()->insert(options.metadata.begin(), options.metadata.end());
  request.set_force(options.force);
  request.set_follow(options.follow);

  const std::chrono::milliseconds limit = connection.options().timeout;
  Watchdog watchdog(options.stop);
  RETURN_IF_ERROR(watchdog.Start(limit));
  v1::LoadResponse last;
  std::chrono::steady_clock::time_point last_heard;
  const auto call = [&](internal::Attempt& attempt) {
    const auto reader = attempt.Reader<v1::LoadResponse>("/gpumemd.v1.DaemonService/Load", request);
    for (v1::LoadResponse message; reader->Read(&message);) {
      last_heard = std::chrono::steady_clock::now();
      if (message.waiting() || message.done_bytes() != last.done_bytes()) watchdog.Feed();
      last = message;
      const bool has_total = last.total_bytes() > 0 || last.has_bundle();
      if (options.progress && has_total) options.progress(last.done_bytes(), last.total_bytes());
    }
    return reader->Finish();
  };
  const absl::Status status =
      connection.calls().Streaming(request, call, {std::nullopt, watchdog.token()});
  if (last.has_bundle()) return LoadResult{wire::FromProto(last.bundle()), last.reused()};
  if (watchdog.starved()) {
    const bool answers = std::chrono::steady_clock::now() - last_heard < limit / 2;
    return Error(Reason::kTimeout, "the load of {} stood still for {} ms, at {} of {} bytes: {}",
                 Quote(name), limit.count(), last.done_bytes(), last.total_bytes(),
                 answers
                     ? fmt::format("the daemon gets nothing from {}; check its disk", Quote(path))
                     : "the daemon does not answer");
  }
  RETURN_IF_ERROR(status);
  return Error(Reason::kUnknown, "the daemon ended the load of {} without a result", Quote(name));
}

// Publish checks this too, but only after all has been sent.
absl::Status ExpectVersion(const Client& client, std::string_view name, std::uint64_t expected) {
  const absl::StatusOr<BundleDescription> current = client.DescribeBundle(name);
  if (ReasonOf(current.status()) != Reason::kUnknownBundle) RETURN_IF_ERROR(current);
  const std::uint64_t found = current.ok() ? current->bundle.version : kAbsent;
  if (found == expected) return absl::OkStatus();
  const auto text = [](std::uint64_t version) {
    return version == kAbsent ? "no version" : fmt::format("version {}", version);
  };
  return Error(Reason::kVersionMismatch, "expected {} of {}, found {}", text(expected), Quote(name),
               text(found));
}

// Uploads the checkpoint's side files into one buffer of host memory.
absl::StatusOr<Tensors> UploadSideFiles(const Client& client,
                                        const format::Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const format::FileContents contents, checkpoint.ReadSideFiles());
  Tensors files;
  if (contents.empty()) return files;
  std::string joined;
  for (const auto& [path, bytes] : contents) joined += bytes;
  ASSIGN_OR_RETURN(const Buffer buffer, client.Upload(std::as_bytes(std::span(joined)),
                                                      {.device = "cpu", .for_bundle = true}));
  std::uint64_t offset = 0;
  for (const auto& [path, bytes] : contents) {
    ASSIGN_OR_RETURN(TensorLayout layout,
                     TensorLayout::Make(Dtype::kU8, {std::ssize(bytes)}, {}, offset));
    files.emplace(path, Tensor{buffer, std::move(layout)});
    offset += bytes.size();
  }
  return files;
}

absl::StatusOr<LoadResult> LoadByUpload(const Client& client, Connection& connection,
                                        std::string_view name, std::string_view path,
                                        const LoadOptions& options) {
  if (options.expected_version) {
    RETURN_IF_ERROR(ExpectVersion(client, name, *options.expected_version));
  }
  const auto tree = format::FileTree::Anywhere();
  ASSIGN_OR_RETURN(const auto checkpoint, format::Checkpoint::Open(tree, path));
  ASSIGN_OR_RETURN(
      const Buffer image,
      client.Allocate(checkpoint.image_bytes(), {.device = options.device, .for_bundle = true}));
  PublishOptions publish{options.metadata, options.expected_version};
  publish.metadata.insert(checkpoint.metadata().begin(), checkpoint.metadata().end());
  ASSIGN_OR_RETURN(publish.files, UploadSideFiles(client, checkpoint));
  ASSIGN_OR_RETURN(auto manifest, internal::Manifest::Start(name, publish));
  for (const format::Checkpoint::Tensor& tensor : checkpoint.tensors()) {
    RETURN_IF_ERROR(manifest.Add(tensor.name, image, TensorLayout(tensor.layout)));
  }

  RETURN_IF_ERROR(internal::Fill(image, std::bind_front(&format::Checkpoint::Read, &checkpoint),
                                 options.progress, options.stop));
  RETURN_IF_ERROR(checkpoint.ExpectUnchanged());
  if (options.progress) options.progress(image.size(), image.size());
  if (options.stop.stop_requested()) return Stopped(name);
  ASSIGN_OR_RETURN(BundleInfo info, manifest.Publish(connection));
  return LoadResult{std::move(info)};
}

}  // namespace

absl::StatusOr<LoadResult> Client::Load(std::string_view name, std::string_view path,
                                        const LoadOptions& options) const {
  RETURN_IF_ERROR(connection_->CheckUsable());
  RETURN_IF_ERROR(internal::CheckNameAndMetadata(name, options.metadata));
  RETURN_IF_ERROR(ExpectUtf8("the device", options.device));
  if (options.upload && (options.follow || IsUrl(path))) {
    return Error(Reason::kInvalidArgument,
                 "only files here can be uploaded; the daemon reads and follows URLs");
  }
  if (options.stop.stop_requested()) return Stopped(name);
  auto result = [&]() -> absl::StatusOr<LoadResult> {
    RETURN_IF_ERROR(RecoverFirst(connection_, {.stop = options.stop}));
    return options.upload ? LoadByUpload(*this, *connection_, name, path, options)
                          : LoadInDaemon(*connection_, name, path, options);
  }();
  if (!result.ok() && options.stop.stop_requested()) return Stopped(name);
  return result;
}

}  // namespace gpumemd
