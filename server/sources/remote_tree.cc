#include "server/sources/remote_tree.h"

#include <filesystem>
#include <map>
#include <mutex>

#include "common/status.h"
#include "server/sources/remote_file.h"
#include "server/sync/parallel.h"

namespace gpumemd::server {
namespace {

constexpr int kHeadFetchers = 16;

// What the entries of one load share. Thread-safe.
class RemoteTree : public std::enable_shared_from_this<RemoteTree> {
 public:
  RemoteTree(std::shared_ptr<HttpSession> session, std::unique_ptr<ObjectStore> store,
             SourceUrl url, std::vector<std::string> roots)
      : session_(std::move(session)),
        store_(std::move(store)),
        url_(std::move(url)),
        roots_(std::move(roots)) {}

  // A slash at the end of `path` says that it is a folder.
  StatusOr<format::Entry> Find(std::string path);

  // Each folder is listed once, so a load sees one state of it.
  absl::StatusOr<const Listing*> List(const std::string& folder) {
    const std::lock_guard lock(mutex_);
    if (!listings_.contains(folder)) {
      ASSIGN_OR_RETURN(Listing listing, store_->List(folder));
      listings_[folder] = std::move(listing);
    }
    return &listings_[folder];
  }

  void NoteOpened(const std::shared_ptr<const RemoteFile>& file) {
    const std::lock_guard lock(mutex_);
    unread_.push_back(file);
  }

 private:
  // Null for a folder.
  absl::StatusOr<std::shared_ptr<const RemoteFile>> Resolve(const std::string& path,
                                                            const std::string& shown,
                                                            bool is_folder);

  bool IsListed(const std::string& folder) {
    const std::lock_guard lock(mutex_);
    return store_->lists_everything() || listings_.contains(folder);
  }

  // A model has many files, and each first request takes a round trip or three.
  void FetchHeads() {
    std::unique_lock lock(mutex_);
    const auto files = std::exchange(unread_, {});
    lock.unlock();
    const auto fetch = [&files](int, std::uint64_t index, Interrupt) {
      const auto file = files[index].lock();
      return file ? file->FetchHead() : absl::OkStatus();
    };
    // A file keeps its failure for when it is read.
    InParallel(kHeadFetchers, files.size(), fetch, session_->interrupt()).IgnoreError();
  }

  const std::shared_ptr<HttpSession> session_;
  const std::unique_ptr<ObjectStore> store_;
  const SourceUrl url_;
  const std::vector<std::string> roots_;
  const RemoteFile::Context context_{*session_, *store_, [this] { FetchHeads(); }};

  std::mutex mutex_;  // Guards what follows.
  std::map<std::string, Listing> listings_;
  std::vector<std::weak_ptr<const RemoteFile>> unread_;
};

class RemoteNode final : public format::Node {
 public:
  // `file` is null for a folder.
  RemoteNode(std::shared_ptr<RemoteTree> tree, std::string path, std::string shown,
             std::shared_ptr<const RemoteFile> file)
      : tree_(std::move(tree)),
        path_(std::move(path)),
        shown_(std::move(shown)),
        file_(std::move(file)) {}

  const std::string& path() const override { return shown_; }
  bool is_folder() const override { return !file_; }
  bool is_regular_file() const override { return file_ != nullptr; }

  StatusOr<format::Entry> Find(std::string_view path) const override {
    // A key may have two slashes in a row, so only the new part is tidied.
    const std::string folder =
        file_ ? path_.substr(0, path_.rfind('/') + 1) : path_ + (path_.empty() ? "" : "/");
    return tree_->Find(folder + std::filesystem::path(path).lexically_normal().string());
  }

  StatusOr<std::vector<std::string>> List() const override {
    const auto listing = tree_->List(path_);
    RETURN_IF_ERROR(format::AboutPath(shown_, FromAbseil(listing.status())));
    std::vector<std::string> names;
    for (const auto& [name, object] : **listing) {
      if (!name.starts_with('.')) names.push_back(name);
    }
    return names;
  }

  StatusOr<format::OpenFile> Open() const override {
    if (!file_)
      return format::AboutPath(shown_, Error(Reason::kBadFile, "it is a folder, not a file"));
    tree_->NoteOpened(file_);
    return file_;
  }

 private:
  const std::shared_ptr<RemoteTree> tree_;
  const std::string path_;
  const std::string shown_;
  const std::shared_ptr<const RemoteFile> file_;
};

StatusOr<format::Entry> RemoteTree::Find(std::string path) {
  const bool is_folder = path.empty() || path.ends_with('/');
  if (path.ends_with('/')) path.pop_back();
  SourceUrl url = url_;
  url.path = path;
  const std::string shown = url.ToString();
  // An index can name anything as a shard.
  RETURN_IF_ERROR(format::AboutPath(shown, SourceUrl::Parse(shown).status()));
  RETURN_IF_ERROR(url.ExpectBeneath(roots_));
  auto file = Resolve(path, shown, is_folder);
  RETURN_IF_ERROR(format::AboutPath(shown, FromAbseil(file.status())));
  return std::make_shared<RemoteNode>(shared_from_this(), path, shown, *std::move(file));
}

absl::StatusOr<std::shared_ptr<const RemoteFile>> RemoteTree::Resolve(const std::string& path,
                                                                      const std::string& shown,
                                                                      bool is_folder) {
  const std::shared_ptr<const RemoteFile::Context> context(shared_from_this(), &context_);
  const std::size_t name = path.rfind('/') + 1;
  absl::Status missing = Error(Reason::kUnknownFile, "there is no such file or folder");
  if (const std::string parent = path.substr(0, std::max<std::size_t>(name, 1) - 1);
      !path.empty() && IsListed(parent)) {
    ASSIGN_OR_RETURN(const Listing* listing, List(parent));
    const auto found = listing->find(path.substr(name));
    if (found == listing->end()) return missing;
    if (found->second.is_folder) return nullptr;
    return std::make_shared<RemoteFile>(context, shown, path, found->second);
  }
  if (!is_folder) {
    // Reading an object needs no right to list, and without that right S3 calls a missing one
    // forbidden.
    auto file = std::make_shared<RemoteFile>(context, shown, path, std::nullopt);
    missing = file->FetchHead();
    if (missing.ok()) return file;
    const Reason reason = ReasonOf(missing);
    if (reason != Reason::kUnknownFile && reason != Reason::kPermissionDenied) return missing;
  }
  const auto listing = List(path);
  if (listing.ok() && !(*listing)->empty()) return nullptr;
  const bool says_more =
      !listing.ok() && (is_folder || ReasonOf(listing.status()) != Reason::kUnsupported);
  return says_more ? listing.status() : missing;
}

absl::StatusOr<std::unique_ptr<ObjectStore>> OpenStore(HttpSession& session, const SourceUrl& url) {
  if (url.scheme == SourceUrl::Scheme::kHub) return OpenHubModel(session, url);
  if (url.scheme == SourceUrl::Scheme::kS3) return OpenS3Bucket(session, url);
  return OpenWebServer(url);
}

}  // namespace

StatusOr<format::Entry> FindRemote(std::shared_ptr<HttpSession> session, const SourceUrl& url,
                                   std::vector<std::string> roots) {
  RETURN_IF_ERROR(url.ExpectBeneath(roots));
  auto store = OpenStore(*session, url);
  RETURN_IF_ERROR(format::AboutPath(url.ToString(), FromAbseil(store.status())));
  return std::make_shared<RemoteTree>(std::move(session), *std::move(store), url, std::move(roots))
      ->Find(url.path);
}

}  // namespace gpumemd::server
