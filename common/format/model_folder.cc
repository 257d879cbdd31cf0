#include "common/format/model_folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <initializer_list>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "common/format/file.h"
#include "common/format/text.h"
#include "common/status.h"

namespace gpumemd::format {
namespace {

using Names = std::vector<std::string>;

Names EndingIn(const Names& names, std::initializer_list<std::string_view> endings) {
  Names found;
  for (const std::string& name : names) {
    const auto fits = [&name](std::string_view ending) { return name.ends_with(ending); };
    if (std::ranges::any_of(endings, fits)) found.push_back(name);
  }
  return found;
}

std::string Enumerate(const Names& names) {
  Names shown(std::min<std::size_t>(names.size(), 8));
  std::transform(names.begin(), names.begin() + std::ssize(shown), shown.begin(), Quote);
  if (shown.size() < names.size()) shown.push_back(fmt::format("{} in all", names.size()));
  return fmt::format("{}", fmt::join(shown, ", "));
}

// Such as model-00001-of-00002.safetensors.
bool IsOneOfSeveral(const std::string& name) {
  const std::size_t of = name.rfind("-of-");
  if (of == std::string::npos) return false;
  int count = 0;
  return absl::SimpleAtoi(name.substr(of + 4, name.find('.', of) - of - 4), &count) && count > 1;
}

absl::StatusOr<std::string> Choose(const Names& names) {
  for (const char* usual : {"model.safetensors.index.json", "model.safetensors"}) {
    if (std::ranges::binary_search(names, usual)) return usual;
  }
  const Names pickles = EndingIn(names, {".bin", ".pt", ".pth", ".ckpt", ".pkl"});
  Names candidates = EndingIn(names, {".safetensors.index.json"});
  if (candidates.empty()) candidates = EndingIn(names, {".safetensors"});
  if (candidates.empty() && pickles.empty()) candidates = EndingIn(names, {".npy"});

  if (std::ranges::any_of(candidates, IsOneOfSeveral)) {
    return Error(Reason::kUnknownFile,
                 "it holds shards ({}), but not their .safetensors.index.json",
                 Enumerate(candidates));
  }
  if (candidates.size() == 1) return candidates.front();
  if (!candidates.empty()) {
    return Error(Reason::kBadFile, "it holds several checkpoints, so name one: {}",
                 Enumerate(candidates));
  }
  if (!pickles.empty()) {
    return Error(Reason::kBadFile,
                 "it holds only pickles ({}), which can run code and never load; convert them to "
                 "safetensors",
                 Enumerate(pickles));
  }
  return Error(Reason::kUnknownFile, "it holds no .safetensors or .npy file{}",
               names.empty() ? "" : ", only " + Enumerate(names));
}

// The snapshot that refs/main names, or without that file, the only one.
absl::StatusOr<Entry> FindSnapshot(const Entry& model) {
  ASSIGN_OR_RETURN(const Entry snapshots, model.Find("snapshots"));
  const auto main = model.Find("refs/main");
  if (ReasonOf(main.status()) == Reason::kUnknownFile) {
    ASSIGN_OR_RETURN(const Names revisions, snapshots.List());
    if (revisions.size() == 1) return snapshots.Find(revisions.front());
    return Annotate(main.status(),
                    fmt::format("name one of the snapshots ({})", Enumerate(revisions)));
  }
  RETURN_IF_ERROR(main);
  ASSIGN_OR_RETURN(const File file, main->Open());
  auto revision = ReadText(file);
  RETURN_IF_ERROR(file.About(revision.status()));
  absl::StripAsciiWhitespace(&*revision);
  if (revision->empty() || revision->size() > NAME_MAX ||
      !std::ranges::all_of(*revision, absl::ascii_isalnum)) {
    return file.About(Error(Reason::kBadFile, "it holds {}, not a revision", Quote(*revision)));
  }
  return snapshots.Find(*revision);
}

absl::StatusOr<Entry> FindAmong(const Entry& folder, const Names& names) {
  const auto name = Choose(names);
  RETURN_IF_ERROR(AboutPath(folder.path(), name.status()));
  return folder.Find(*name);
}

}  // namespace

absl::StatusOr<Entry> FindCheckpointIn(const Entry& folder) {
  ASSIGN_OR_RETURN(const Names names, folder.List());
  if (!std::ranges::binary_search(names, "snapshots") || Choose(names).ok()) {
    return FindAmong(folder, names);
  }
  ASSIGN_OR_RETURN(const Entry snapshot, FindSnapshot(folder));
  ASSIGN_OR_RETURN(const Names in_snapshot, snapshot.List());
  return FindAmong(snapshot, in_snapshot);
}

}  // namespace gpumemd::format
