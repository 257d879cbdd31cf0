#include "common/format/hub_cache.h"

#include <algorithm>
#include <climits>
#include <locale>
#include <optional>

#include "common/base/status.h"
#include "common/format/file.h"
#include "common/format/text.h"
#include "common/format/weight_files.h"

namespace gpumemd::format {
namespace {

bool IsAlphanumeric(char c) { return std::isalnum(c, std::locale::classic()); }

// The name of the folder that a cache has for `id`, if that can be a model's.
std::optional<std::string> CacheFolderOf(std::string_view id) {
  const auto is_name = [](std::string_view part) {
    return !part.empty() && !part.starts_with('.') && std::ranges::all_of(part, [](char c) {
      return IsAlphanumeric(c) || c == '-' || c == '_' || c == '.';
    });
  };
  const std::vector<std::string_view> parts = Split(id, '/');
  if (parts.size() > 2 || !std::ranges::all_of(parts, is_name)) return std::nullopt;
  return "models--" + Join(parts, "--");
}

StatusOr<std::string> ReadRef(const Entry& ref) {
  ASSIGN_OR_RETURN(const OpenFile file, ref->Open());
  const auto text = ReadText(*file);
  RETURN_IF_ERROR(file->About(text.status()));
  std::string commit(Trim(*text));
  if (commit.empty() || commit.size() > NAME_MAX || !std::ranges::all_of(commit, IsAlphanumeric)) {
    return file->About(Error(Reason::kBadFile, "it holds {}, not a revision", Quote(commit)));
  }
  return commit;
}

// `revision` is a ref or a commit. Without one it is main, or else the only snapshot.
StatusOr<Entry> FindSnapshot(const Entry& model, std::optional<std::string_view> revision) {
  ASSIGN_OR_RETURN(const Entry snapshots, model->Find("snapshots"));
  const auto ref = model->Find(Format("refs/{}", revision.value_or("main")));
  if (ReasonOf(ref.status()) == Reason::kUnknownFile) {
    ASSIGN_OR_RETURN(const FileNames commits, snapshots->List());
    if (!revision && commits.size() == 1) return snapshots->Find(commits.front());
    if (revision && std::ranges::binary_search(commits, *revision)) {
      return snapshots->Find(*revision);
    }
    return Annotate(ref.status(), Format("name one of the snapshots ({})", QuoteNames(commits)));
  }
  RETURN_IF_ERROR(ref);
  ASSIGN_OR_RETURN(const std::string commit, ReadRef(*ref));
  return snapshots->Find(commit);
}

StatusOr<Entry> FindInCaches(const FileTree& tree, std::string_view path, const Status& missing) {
  const std::size_t at = path.find('@');
  const auto folder = CacheFolderOf(path.substr(0, at));
  if (!folder) return missing;
  const auto revision =
      at == std::string_view::npos ? std::nullopt : std::optional(path.substr(at + 1));
  Status failure;
  for (const std::string& cache : tree.PossibleCaches()) {
    const auto model = tree.Find(Format("{}/{}", cache, *folder));
    if (!model.ok()) continue;
    auto snapshot = FindSnapshot(*model, revision);
    if (snapshot.ok()) return snapshot;
    failure.Update(snapshot.status());
  }
  RETURN_IF_ERROR(failure);
  return Error(Reason::kUnknownFile, "{}; nor has a Hugging Face cache there {}",
               MessageOf(missing), Quote(*folder));
}

}  // namespace

StatusOr<Entry> FindModel(const FileTree& tree, std::string_view path) {
  auto entry = tree.Find(path);
  if (ReasonOf(entry.status()) == Reason::kUnknownFile) {
    return FindInCaches(tree, path, entry.status());
  }
  if (!entry.ok() || !(*entry)->is_folder()) return entry;
  ASSIGN_OR_RETURN(const FileNames names, (*entry)->List());
  const bool in_cache = std::ranges::binary_search(names, "snapshots") && !HasWeights(names);
  return in_cache ? FindSnapshot(*entry, std::nullopt) : entry;
}

}  // namespace gpumemd::format
