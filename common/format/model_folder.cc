#include "common/format/model_folder.h"

#include <algorithm>
#include <climits>
#include <locale>

#include "common/base/status.h"
#include "common/format/file.h"
#include "common/format/model_config.h"
#include "common/format/text.h"
#include "common/format/weight_files.h"

namespace gpumemd::format {
namespace {

// The snapshot that refs/main names, or without that file, the only one.
StatusOr<Entry> FindSnapshot(const Entry& model) {
  ASSIGN_OR_RETURN(const Entry snapshots, model.Find("snapshots"));
  const auto main = model.Find("refs/main");
  if (ReasonOf(main.status()) == Reason::kUnknownFile) {
    ASSIGN_OR_RETURN(const FileNames revisions, snapshots.List());
    if (revisions.size() == 1) return snapshots.Find(revisions.front());
    return Annotate(main.status(), Format("name one of the snapshots ({})", QuoteNames(revisions)));
  }
  RETURN_IF_ERROR(main);
  ASSIGN_OR_RETURN(const File file, main->Open());
  auto revision = ReadText(file);
  RETURN_IF_ERROR(file.About(revision.status()));
  *revision = std::string(Trim(*revision));
  if (revision->empty() || revision->size() > NAME_MAX ||
      !std::ranges::all_of(*revision,
                           [](char c) { return std::isalnum(c, std::locale::classic()); })) {
    return file.About(Error(Reason::kBadFile, "it holds {}, not a revision", Quote(*revision)));
  }
  return snapshots.Find(*revision);
}

StatusOr<ModelConfig> ReadConfigIn(const Entry& folder) {
  ASSIGN_OR_RETURN(const Entry entry, folder.Find("config.json"));
  ASSIGN_OR_RETURN(const File file, entry.Open());
  auto config = ReadModelConfig(file);
  RETURN_IF_ERROR(file.About(config.status()));
  return config;
}

StatusOr<Entry> FindAmong(const Entry& folder, const FileNames& names) {
  StatusOr<ModelConfig> config = ModelConfig{};
  if (std::ranges::binary_search(names, "config.json")) config = ReadConfigIn(folder);
  // Other programs have a config.json too, so its faults matter only where it could decide.
  if (!config.ok() && HasSeveralCheckpoints(names)) return config.status();
  const auto name = ChooseWeights(names, config.value_or(ModelConfig{}));
  RETURN_IF_ERROR(AboutPath(folder.path(), name.status()));
  return folder.Find(*name);
}

}  // namespace

StatusOr<Entry> FindCheckpointIn(const Entry& folder) {
  ASSIGN_OR_RETURN(const FileNames names, folder.List());
  if (!std::ranges::binary_search(names, "snapshots") || HasWeights(names)) {
    return FindAmong(folder, names);
  }
  ASSIGN_OR_RETURN(const Entry snapshot, FindSnapshot(folder));
  ASSIGN_OR_RETURN(const FileNames in_snapshot, snapshot.List());
  return FindAmong(snapshot, in_snapshot);
}

}  // namespace gpumemd::format
