// The kernel is never asked to follow a link or "..". A path is walked one name at a time, each
// opened with O_PATH in the folder before it, which opens no device and waits for no FIFO. Links
// are read from the descriptor and walked in turn, and ".." goes back to a folder that is still
// held. Above the roots, a path is only text. This needs no openat2, which sandboxes often lack.

#include "common/format/file_tree.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <system_error>

#include "common/base/environment.h"
#include "common/base/status.h"
#include "common/format/local_file.h"

namespace gpumemd::format {
namespace {

namespace fs = std::filesystem;

// A point on a walk.
struct WalkState {
  struct Root {
    std::string given;  // Both are absolute and end in a slash.
    std::string real;
  };
  struct Step {
    std::shared_ptr<const UniqueFd> descriptor;
    mode_t type;
    std::string name;
  };

  std::vector<Root> roots;
  // Where the walk is while it is above the roots; after that, the real path of the root it took.
  std::string above = "/";
  // From that root down. Empty above the roots.
  std::vector<Step> steps;
};

constexpr int kMaxLinks = 40;
constexpr std::size_t kMaxDepth = 128;

Status Refusal(int error = errno) {
  const std::string cause = std::system_category().message(error);
  switch (error) {
    case ENOENT:
    case ENOTDIR:
    case ELOOP:
    case ENAMETOOLONG:
      return MakeError(Reason::kUnknownFile, cause);
    case EACCES:
    case EPERM:
      return Error(Reason::kPermissionDenied, "{} for user {}", cause, ::geteuid());
    default:
      return MakeError(Reason::kSystemError, cause);
  }
}

Status Outside(const WalkState& place) {
  std::vector<std::string> roots;
  roots.reserve(place.roots.size());
  for (const WalkState::Root& root : place.roots) roots.push_back(Quote(root.given));
  return Error(Reason::kPermissionDenied, "it is outside the model roots ({})", Join(roots));
}

StatusOr<WalkState::Step> OpenStep(int folder, const std::string& name, int flags) {
  // O_DIRECTORY makes an automounter mount.
  UniqueFd opened(::openat(folder, name.c_str(), O_PATH | O_CLOEXEC | O_DIRECTORY | flags));
  if (!opened && errno == ENOTDIR) {
    opened = UniqueFd(::openat(folder, name.c_str(), O_PATH | O_CLOEXEC | flags));
  }
  struct stat info{};
  if (!opened || ::fstat(opened.get(), &info) != 0) return Refusal();
  return WalkState::Step{std::make_shared<UniqueFd>(std::move(opened)), info.st_mode & S_IFMT,
                         name};
}

// The real path of a place beneath a root.
fs::path RealPathOf(const WalkState& place) {
  fs::path path = place.above;
  for (std::size_t i = 1; i < place.steps.size(); ++i) path /= place.steps[i].name;
  return path;
}

// What to do about a link in `folder` whose target, a blob of a Hugging Face cache, is missing or
// outside the roots. A snapshot links to its model's blobs/, which may link on to the cache's.
std::string HubCacheAdvice(fs::path folder, bool outside) {
  const std::string advice =
      "; the files of a Hugging Face model link into blobs/ in its models--* folder and beside it, "
      "so ";
  if (!outside) return advice + "mount or copy the whole cache, or download the model again";
  while (folder.has_relative_path() && !folder.filename().string().starts_with("models--")) {
    folder = folder.parent_path();
  }
  const std::string flag =
      folder.has_relative_path() ? ": --model-root " + Quote(folder.parent_path().string()) : "";
  return advice + "the whole cache must be mounted and be a model root" + flag;
}

class Walk {
 public:
  explicit Walk(WalkState& place) : place_(place) {}

  Status Follow(std::string_view path) {
    if (path.starts_with('/')) {
      place_.steps.clear();
      place_.above = "/";
      RETURN_IF_ERROR(EnterIfRoot());
    }
    while (!path.empty()) {
      if (!place_.steps.empty() && place_.steps.back().type != S_IFDIR) return Refusal(ENOTDIR);
      const std::string name(path.substr(0, path.find('/')));
      path.remove_prefix(std::min(name.size() + 1, path.size()));
      if (name.empty() || name == ".") continue;
      RETURN_IF_ERROR(name == ".." ? Ascend() : Descend(name));
    }
    return OkStatus();
  }

 private:
  Status EnterIfRoot() {
    for (const WalkState::Root& root : place_.roots) {
      if (place_.above != root.given && place_.above != root.real) continue;
      ASSIGN_OR_RETURN(WalkState::Step step, OpenStep(AT_FDCWD, root.real, 0));
      place_.steps = {std::move(step)};
      place_.above = root.real;
      break;
    }
    return OkStatus();
  }

  Status Ascend() {
    if (place_.steps.size() > 1) {
      place_.steps.pop_back();
      return OkStatus();
    }
    // From the top again, as the parent of one root may lie in another.
    return Follow(fs::path(place_.above).parent_path().parent_path().string());
  }

  Status Descend(const std::string& name) {
    if (place_.steps.empty()) {
      place_.above += name + '/';
      const bool towards_root =
          std::ranges::any_of(place_.roots, [this](const WalkState::Root& root) {
            return root.given.starts_with(place_.above) || root.real.starts_with(place_.above);
          });
      return towards_root ? EnterIfRoot() : Outside(place_);
    }
    if (place_.steps.size() > kMaxDepth) return Refusal(ENAMETOOLONG);
    ASSIGN_OR_RETURN(auto step, OpenStep(place_.steps.back().descriptor->get(), name, O_NOFOLLOW));
    if (step.type == S_IFLNK) return FollowLink(step);
    place_.steps.push_back(std::move(step));
    return OkStatus();
  }

  Status FollowLink(const WalkState::Step& link) {
    if (++links_ > kMaxLinks) return Refusal(ELOOP);
    std::string target(PATH_MAX, '\0');
    const ssize_t size = ::readlinkat(link.descriptor->get(), "", target.data(), target.size());
    if (size < 0) return Refusal();
    target.resize(size);

    const fs::path folder = RealPathOf(place_);
    const int links_before = links_;
    Status status = Follow(target);
    // Of a chain of links, the last is the one to name.
    if (status.ok() || links_ != links_before) return status;
    const bool dangles = ReasonOf(status) == Reason::kUnknownFile;
    const bool outside = place_.steps.empty();
    const bool lacks_blob = (dangles || outside) && target.find("../blobs/") != std::string::npos;
    return Error(ReasonOf(status), "{} is a {}link to {}: {}{}", Quote(link.name),
                 dangles ? "dangling " : "", Quote(target), MessageOf(status),
                 lacks_blob ? HubCacheAdvice(folder, outside) : "");
  }

  WalkState& place_;
  int links_ = 0;
};

std::string WithSlash(const fs::path& folder) { return (folder / "").string(); }

// Roots are looked up anew each time, as one may be mounted or relinked while a daemon runs.
WalkState::Root FindRoot(const std::string& root) {
  std::error_code error;
  const fs::path absolute = fs::absolute(root, error);
  const fs::path real = fs::canonical(absolute, error);
  return {WithSlash(absolute.lexically_normal()), WithSlash(error ? absolute : real)};
}

std::string_view TypeName(mode_t type) {
  if (type == S_IFDIR) return "folder";
  if (type == S_IFIFO) return "FIFO";
  return type == S_IFSOCK ? "socket" : "device";
}

StatusOr<UniqueFd> OpenForReading(const WalkState& place) {
  const WalkState::Step& step = place.steps.back();
  if (step.type != S_IFREG) {
    return Error(Reason::kBadFile, "it is a {}, not a regular file", TypeName(step.type));
  }
  // This opens the very file that was examined, whatever its name leads to by now.
  const std::string same_file = Format("/proc/self/fd/{}", step.descriptor->get());
  UniqueFd file(::open(same_file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (file) return file;
  return errno == ENOENT ? SystemError("cannot open it through /proc") : Refusal();
}

class LocalNode final : public Node {
 public:
  static StatusOr<Entry> Resolve(WalkState from, std::string_view path, std::string shown);

  const std::string& path() const override { return path_; }
  bool is_folder() const override { return place_.steps.back().type == S_IFDIR; }
  bool is_regular_file() const override { return place_.steps.back().type == S_IFREG; }

  StatusOr<Entry> Find(std::string_view path) const override;
  StatusOr<std::vector<std::string>> List() const override;
  StatusOr<OpenFile> Open() const override;

 private:
  std::string path_;
  WalkState place_;
  WalkState folder_;  // Where Find starts.
};

StatusOr<Entry> LocalNode::Resolve(WalkState from, std::string_view path, std::string shown) {
  LocalNode entry;
  entry.path_ = std::move(shown);
  const Status status = [&]() -> Status {
    if (path.size() >= PATH_MAX) return Refusal(ENAMETOOLONG);
    if (path.find('\0') != std::string_view::npos) return Refusal(ENOENT);
    const std::size_t name = path.rfind('/') + 1;
    Walk walk(from);
    RETURN_IF_ERROR(walk.Follow(path.substr(0, name)));
    entry.folder_ = from;
    RETURN_IF_ERROR(walk.Follow(name == path.size() ? "." : path.substr(name)));
    return from.steps.empty() ? Outside(from) : OkStatus();
  }();
  RETURN_IF_ERROR(AboutPath(entry.path_, status));
  entry.place_ = std::move(from);
  if (entry.is_folder()) entry.folder_ = entry.place_;
  return std::make_shared<LocalNode>(std::move(entry));
}

StatusOr<Entry> LocalNode::Find(std::string_view path) const {
  const fs::path folder = is_folder() ? fs::path(path_) : fs::path(path_).parent_path();
  return Resolve(folder_, path, folder / path);
}

StatusOr<std::vector<std::string>> LocalNode::List() const {
  const int descriptor =
      ::openat(place_.steps.back().descriptor->get(), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return AboutPath(path_, Refusal());
  const auto close = [](DIR* opened) { ::closedir(opened); };
  const std::unique_ptr<DIR, decltype(close)> folder(::fdopendir(descriptor));
  if (!folder) {
    const UniqueFd unused(descriptor);
    return AboutPath(path_, Refusal());
  }
  std::vector<std::string> names;
  while (true) {
    errno = 0;
    const dirent* found = ::readdir(folder.get());
    if (found == nullptr) break;
    if (found->d_name[0] != '.') names.emplace_back(found->d_name);
  }
  if (errno != 0) return AboutPath(path_, Refusal());
  std::ranges::sort(names);
  return names;
}

StatusOr<OpenFile> LocalNode::Open() const {
  auto descriptor = OpenForReading(place_);
  auto file = descriptor.ok() ? AdoptLocalFile(*std::move(descriptor), path_) : descriptor.status();
  RETURN_IF_ERROR(AboutPath(path_, file.status()));
  return file;
}

}  // namespace

FileTree FileTree::Anywhere() { return {{"/"}, true}; }

FileTree FileTree::Beneath(std::vector<std::string> roots) {
  std::erase(roots, "");
  return {std::move(roots), false};
}

StatusOr<Entry> FileTree::Find(std::string_view path) const {
  if (roots_.empty()) {
    return Error(Reason::kPermissionDenied,
                 "there is no model root to read {} from: start the daemon with --model-root DIR, "
                 "or load with --upload",
                 Quote(path));
  }
  if (path.empty()) return Error(Reason::kUnknownFile, "the path is empty");
  WalkState top;
  for (const std::string& root : roots_) top.roots.push_back(FindRoot(root));
  if (anywhere_ || path.starts_with('/')) {
    std::error_code error;
    const fs::path absolute = fs::absolute(path, error);
    if (error) return AboutPath(path, Refusal(error.value()));
    return LocalNode::Resolve(top, absolute.string(), std::string(path));
  }

  std::vector<std::string> misses;
  Status refusal;
  for (const WalkState::Root& root : top.roots) {
    auto entry =
        LocalNode::Resolve(top, root.real + std::string(path), root.given + std::string(path));
    if (entry.ok()) return entry;
    if (ReasonOf(entry.status()) != Reason::kUnknownFile) refusal.Update(entry.status());
    misses.push_back(MessageOf(entry.status()));
  }
  RETURN_IF_ERROR(refusal);
  return Error(Reason::kUnknownFile, "{}", Join(misses, "; "));
}

std::vector<std::string> FileTree::PossibleCaches() const {
  if (anywhere_) {
    const std::string caches =
        OrEnvironment({}, "XDG_CACHE_HOME", OrEnvironment({}, "HOME") + "/.cache");
    const std::string home = OrEnvironment({}, "HF_HOME", caches + "/huggingface");
    return {OrEnvironment({}, "HF_HUB_CACHE", home + "/hub")};
  }
  // A root may be the cache, a folder above it, or one model's folder in it.
  return {".", "hub", "huggingface/hub", ".cache/huggingface/hub", ".."};
}

}  // namespace gpumemd::format
