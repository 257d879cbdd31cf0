#include "client/cli/file_plan.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "client/cli/commands.h"
#include "common/base/bytes.h"
#include "common/format/gguf.h"
#include "common/format/npy.h"
#include "common/format/safetensors.h"
#include "common/format/side_files.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

class TextSource final : public format::Source {
 public:
  explicit TextSource(std::string_view text) : text_(text) {}

  std::uint64_t size() const override { return text_.size(); }
  StatusOr<std::string> Read(std::uint64_t offset, std::size_t size) const override {
    return std::string(text_.substr(offset, size));
  }

 private:
  std::string_view text_;
};

FilePlan EndToEnd(std::string header, const std::vector<Tensor>& tensors) {
  FilePlan plan{std::move(header)};
  plan.size = plan.header.size();
  for (const Tensor& tensor : tensors) {
    plan.tensors.emplace_back(plan.size, tensor);
    plan.size += tensor.layout.size_bytes();
  }
  return plan;
}

std::string FolderPrefixOf(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

absl::StatusOr<FilePlan> PlanSafetensors(const Tensors& tensors, Metadata metadata) {
  // The widest elements first, which keeps all aligned, and then as they lie in memory.
  std::vector<const Tensors::value_type*> entries;
  entries.reserve(tensors.size());
  for (const auto& entry : tensors) entries.push_back(&entry);
  std::ranges::sort(entries, {}, [](const Tensors::value_type* entry) {
    const auto& [buffer, layout] = entry->second;
    return std::tuple(-DtypeBits(layout.dtype()), std::string_view(buffer.handle()),
                      layout.begin_byte(), std::string_view(entry->first));
  });
  std::vector<format::StoredTensor> stored;
  std::vector<Tensor> ordered;
  for (const auto* entry : entries) {
    stored.push_back({entry->first, entry->second.layout});
    ordered.push_back(entry->second);
  }
  metadata.erase(kKindKey);
  ASSIGN_OR_RETURN(std::string header, format::MakeSafetensorsHeader(stored, metadata));
  return EndToEnd(std::move(header), ordered);
}

// Takes what the header at `path` lists out of `tensors`.
absl::StatusOr<FilePlan> PlanGguf(const std::string& path, const Tensor& kept, Tensors& tensors) {
  FilePlan plan{std::string(kept.layout.size_bytes(), '\0')};
  RETURN_IF_ERROR(kept.Download(std::as_writable_bytes(std::span(plan.header))));
  const auto header = format::ReadGgufHeader(TextSource(plan.header));
  RETURN_IF_ERROR(format::AboutPath(path, header.status()));
  plan.header.resize(std::min(plan.header.size(), header->size_bytes));
  plan.size = plan.header.size();
  for (const auto& [name, layout] : header->tensors) {
    const auto found = tensors.extract(FolderPrefixOf(path) + name);
    if (!found || found.mapped().layout.dtype() != layout.dtype() ||
        found.mapped().layout.shape() != layout.shape()) {
      return Error(Reason::kLayoutMismatch, "the bundle has no tensor {} as {} describes it",
                   Quote(name), Quote(path));
    }
    plan.tensors.emplace_back(layout.begin_byte(), found.mapped());
    plan.size = RoundUp(layout.end_byte(), format::GgufAlignment(*header));
  }
  return plan;
}

// Gives each tensor to the file in the deepest folder that its name begins with, or else to the
// topmost. `files` are by their folders.
absl::Status PlanComponents(const std::map<std::string, std::string>& files, const Tensors& tensors,
                            const Metadata& metadata, FolderPlan& plan) {
  std::map<std::string, Tensors> components;
  for (const auto& [name, tensor] : tensors) {
    const auto owns = [&name](const auto& file) { return name.starts_with(file.first); };
    const auto owner = std::find_if(files.rbegin(), files.rend(), owns);
    if (owner == files.rend()) {
      components[files.begin()->second].emplace(name, tensor);
    } else {
      components[owner->second].emplace(name.substr(owner->first.size()), tensor);
    }
  }
  for (const auto& [folder, path] : files) {
    ASSIGN_OR_RETURN(FilePlan file, PlanSafetensors(components[path], metadata));
    plan.emplace_back(path, std::move(file));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<FilePlan> PlanFile(const Bundle& bundle, const Tensors& tensors,
                                  const std::string& format) {
  const std::string name = Quote(bundle.info().name);
  if (format == "safetensors") return PlanSafetensors(tensors, bundle.metadata());
  if (format == "gguf") {
    std::vector<std::string> splits;
    for (const auto& [path, file] : bundle.files()) {
      if (path.ends_with(format::kGgufEnding)) splits.push_back(path);
    }
    Tensors rest = tensors;
    if (splits.size() == 1) return PlanGguf(splits[0], bundle.files().at(splits[0]), rest);
    return Error(Reason::kInvalidArgument, "{} was loaded from {} GGUF files, so write {}", name,
                 splits.size(), splits.empty() ? "a .safetensors file" : "a folder");
  }
  if (tensors.size() != 1) {
    return Error(
        Reason::kInvalidArgument,
        "{} has {} tensors, and the format {} holds one; choose it with --tensor, or write "
        "a .safetensors file",
        name, tensors.size(), format);
  }
  const Tensor& only = tensors.begin()->second;
  if (format == "raw") return EndToEnd("", {only});
  ASSIGN_OR_RETURN(std::string header, format::MakeNpyHeader(only.layout));
  return EndToEnd(std::move(header), {only});
}

absl::StatusOr<FolderPlan> PlanFolder(const Bundle& bundle) {
  FolderPlan plan;
  FolderPlan side_files;
  std::map<std::string, std::string> safetensors;
  Tensors rest = bundle.tensors();
  for (const auto& [path, file] : bundle.files()) {
    RETURN_IF_ERROR(format::CheckSideFilePath(path));
    if (path.ends_with(format::kGgufEnding)) {
      ASSIGN_OR_RETURN(FilePlan split, PlanGguf(path, file, rest));
      plan.emplace_back(path, std::move(split));
    } else if (path.ends_with(format::kSafetensorsEnding) && file.layout.size_bytes() == 0) {
      safetensors.emplace(FolderPrefixOf(path), path);
    } else {
      side_files.emplace_back(path, EndToEnd("", {file}));
    }
  }
  if (!safetensors.empty()) {
    RETURN_IF_ERROR(PlanComponents(safetensors, rest, bundle.metadata(), plan));
  } else if (!rest.empty() || plan.empty()) {
    return Error(Reason::kInvalidArgument,
                 "{} does not hold a model's folder as it was saved; write a .safetensors file",
                 Quote(bundle.info().name));
  }
  std::ranges::move(side_files, std::back_inserter(plan));
  return plan;
}

}  // namespace gpumemd::cli
