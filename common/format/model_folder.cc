#include "common/format/model_folder.h"

#include <algorithm>
#include <array>
#include <set>

#include "common/base/status.h"
#include "common/format/file.h"
#include "common/format/model_config.h"
#include "common/format/weight_files.h"

namespace gpumemd::format {
namespace {

constexpr std::string_view kPipelineIndex = "model_index.json";
constexpr std::string_view kModuleList = "modules.json";
// A router of sentence-transformers has modules of its own, in all of its subfolders.
constexpr std::string_view kRouterConfig = "router_config.json";

constexpr auto kSideFileEndings =
    std::to_array<std::string_view>({".bpe", ".codes", ".jinja", ".json", ".md", ".model", ".py",
                                     ".spm", ".tiktoken", ".txt", ".vocab", "LICENSE"});

template <typename T>
StatusOr<T> ParseFileIn(const Entry& folder, std::string_view name,
                        StatusOr<T> parse(const Source&)) {
  ASSIGN_OR_RETURN(const Entry entry, folder->Find(name));
  ASSIGN_OR_RETURN(const OpenFile file, entry->Open());
  StatusOr<T> parsed = parse(*file);
  RETURN_IF_ERROR(file->About(parsed.status()));
  return parsed;
}

// The model's folder, or one beneath it.
struct ListedFolder {
  static StatusOr<ListedFolder> List(std::string prefix, const StatusOr<Entry>& entry) {
    RETURN_IF_ERROR(entry);
    ASSIGN_OR_RETURN(FileNames names, (*entry)->List());
    return ListedFolder{std::move(prefix), *entry, std::move(names)};
  }

  bool Has(std::string_view name) const { return std::ranges::binary_search(names, name); }

  StatusOr<ModelConfig> Config() const {
    return Has("config.json") ? ParseFileIn(entry, "config.json", ReadModelConfig) : ModelConfig{};
  }

  std::string prefix;
  Entry entry;
  FileNames names;
};

// Adds those of `names` that are subfolders of `parent`.
Status AddSubfolders(const ListedFolder& parent, const FileNames& names,
                     std::vector<ListedFolder>& folders) {
  for (const std::string& name : std::set(names.begin(), names.end())) {
    if (!parent.Has(name)) continue;
    const auto entry = parent.entry->Find(name);
    if (entry.ok() && !(*entry)->is_folder()) continue;
    ASSIGN_OR_RETURN(ListedFolder folder, ListedFolder::List(parent.prefix + name + '/', entry));
    folders.push_back(folder);
    if (parent.prefix.empty() && folder.Has(kRouterConfig)) {
      RETURN_IF_ERROR(AddSubfolders(folder, folder.names, folders));
    }
  }
  return OkStatus();
}

// The subfolders that the folder's index gives to components.
StatusOr<FileNames> ComponentNames(const ListedFolder& top) {
  if (top.Has(kPipelineIndex)) {
    return ParseFileIn(top.entry, kPipelineIndex, ReadPipelineComponents);
  }
  if (top.Has(kModuleList) && top.Has(kRouterConfig)) return top.names;
  if (top.Has(kModuleList)) return ParseFileIn(top.entry, kModuleList, ReadModulePaths);
  return FileNames();
}

StatusOr<Component> ChooseComponent(const ListedFolder& folder) {
  const StatusOr<ModelConfig> read = folder.Config();
  // Other programs have a config.json too, so its faults matter only where it could decide.
  if (!read.ok() && HasSeveralCheckpoints(folder.names)) return read.status();
  const ModelConfig config = read.value_or(ModelConfig{});
  const auto name = ChooseWeights(folder.names, config);
  RETURN_IF_ERROR(AboutPath(folder.entry->path(), name.status()));
  ASSIGN_OR_RETURN(Entry entry, folder.entry->Find(*name));
  return Component{folder.prefix,
                   {folder.prefix + *name, std::move(entry)},
                   config.transformers_weights == *name};
}

bool IsLibraryFolder(const ListedFolder& folder) {
  if (folder.Has(kPipelineIndex) || folder.Has(kModuleList) || folder.Has("adapter_config.json")) {
    return true;
  }
  const auto config = folder.entry->Find("config.json");
  return config.ok() && (*config)->is_regular_file();
}

bool IsSideFile(std::string_view name) {
  const auto fits = [name](std::string_view ending) { return name.ends_with(ending); };
  const bool is_index = name.ends_with(".json") && name.find(".index.") != std::string_view::npos;
  return std::ranges::any_of(kSideFileEndings, fits) && !is_index && IsUtf8(name);
}

}  // namespace

StatusOr<std::vector<Component>> FindComponents(const Entry& folder) {
  ASSIGN_OR_RETURN(const ListedFolder top, ListedFolder::List("", folder));
  ASSIGN_OR_RETURN(const FileNames names, ComponentNames(top));
  const bool is_pipeline = top.Has(kPipelineIndex);
  for (const std::string& name : names) {
    if (!is_pipeline || top.Has(name)) continue;
    return AboutPath(
        folder->path(),
        Error(Reason::kUnknownFile, "it lacks the subfolder {}; add it, or make it null in {}",
              Quote(name), kPipelineIndex));
  }
  std::vector<ListedFolder> folders;
  if (!is_pipeline && !top.Has(kRouterConfig)) folders.push_back(top);
  RETURN_IF_ERROR(AddSubfolders(top, names, folders));

  std::vector<Component> components;
  for (const ListedFolder& each : folders) {
    const ModelConfig config = each.Config().value_or(ModelConfig{});
    const bool needs_weights = config.for_transformers || config.for_diffusers || names.empty();
    if (!needs_weights && !HasWeights(each.names)) continue;
    ASSIGN_OR_RETURN(Component component, ChooseComponent(each));
    components.push_back(std::move(component));
  }
  if (!components.empty()) return components;
  return AboutPath(folder->path(),
                   Error(Reason::kUnknownFile, "none of its components has weights"));
}

StatusOr<std::vector<FolderFile>> FindSideFiles(const Entry& folder) {
  ASSIGN_OR_RETURN(const ListedFolder top, ListedFolder::List("", folder));
  std::vector<FolderFile> files;
  if (!IsLibraryFolder(top)) return files;
  ASSIGN_OR_RETURN(FileNames subfolders, ComponentNames(top));
  subfolders.insert(subfolders.end(), {"additional_chat_templates", "custom_generate"});
  std::vector folders = {top};
  RETURN_IF_ERROR(AddSubfolders(top, subfolders, folders));
  for (const ListedFolder& each : folders) {
    for (const std::string& name : each.names) {
      if (!IsSideFile(name)) continue;
      ASSIGN_OR_RETURN(Entry entry, each.entry->Find(name));
      if (entry->is_regular_file()) files.push_back({each.prefix + name, std::move(entry)});
      if (files.size() > kMaxSideFiles) {
        return AboutPath(
            folder->path(),
            Error(Reason::kBadFile, "it has more than {} files beside its weights", kMaxSideFiles));
      }
    }
  }
  return files;
}

}  // namespace gpumemd::format
