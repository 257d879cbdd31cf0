#include "common/format/weight_files.h"

#include <algorithm>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <set>

#include "common/base/status.h"
#include "common/format/file_kind.h"
#include "common/format/gguf.h"
#include "common/format/safetensors.h"

namespace gpumemd::format {
namespace {

constexpr std::string_view kIndexEnding = ".safetensors.index.json";

bool HasName(const FileNames& names, std::string_view name) {
  return std::ranges::binary_search(names, name);
}

std::optional<std::string> FirstPresent(const FileNames& names,
                                        std::initializer_list<std::string_view> wanted) {
  for (const std::string_view name : wanted) {
    if (HasName(names, name)) return std::string(name);
  }
  return std::nullopt;
}

FileNames EndingIn(const FileNames& names, std::initializer_list<std::string_view> endings) {
  FileNames found;
  for (const std::string& name : names) {
    const auto fits = [&name](std::string_view ending) { return name.ends_with(ending); };
    if (std::ranges::any_of(endings, fits)) found.push_back(name);
  }
  return found;
}

FileNames PicklesIn(const FileNames& names) {
  return EndingIn(names, {".bin", ".bin.index.json", ".pt", ".pth", ".ckpt", ".pkl"});
}

// What a name such as model.fp16-00001-of-00002.safetensors says.
struct ShardName {
  std::string unsharded;  // model.fp16.safetensors
  std::uint64_t count = 0;
};

std::optional<ShardName> ParseShardName(const std::string& name) {
  const std::size_t of = name.rfind("-of-");
  if (of == std::string::npos) return std::nullopt;
  const std::size_t end = name.find('.', of);
  const auto count = ParseNumber(name.substr(of + 4, end - of - 4));
  if (end == std::string::npos || !count) return std::nullopt;
  return ShardName{name.substr(0, name.substr(0, of).rfind('-')) + name.substr(end), *count};
}

bool IsOneOfSeveral(const std::string& name) {
  const auto shard = ParseShardName(name);
  return shard && shard->count > 1;
}

// The index that `name` belongs to, if it is a shard of a variant such as fp16.
std::optional<std::string> VariantIndexOf(const std::string& name, const FileNames& names) {
  const auto shard = ParseShardName(name);
  if (!shard) return std::nullopt;
  const std::filesystem::path base = std::filesystem::path(shard->unsharded).stem();
  const std::string stem = base.stem();
  const std::string variant = base.extension();
  // The second is how diffusers used to name it.
  return FirstPresent(names, {Format("{}.safetensors.index{}.json", stem, variant),
                              Format("{}.safetensors{}.index.json", stem, variant)});
}

// The safetensors checkpoints, with indexes in place of their shards.
FileNames SafetensorsCheckpointsIn(const FileNames& names) {
  FileNames indexes = EndingIn(names, {kIndexEnding});
  if (!indexes.empty()) return indexes;
  std::set<std::string> found;
  for (const std::string& name : EndingIn(names, {kSafetensorsEnding})) {
    found.insert(VariantIndexOf(name, names).value_or(name));
  }
  return {found.begin(), found.end()};
}

// Each by the first of its splits.
FileNames GgufModelsIn(const FileNames& names) {
  FileNames models;
  std::set<std::string> seen;
  for (const std::string& name : EndingIn(names, {kGgufEnding})) {
    const auto split = ParseShardName(name);
    if (!split || seen.insert(split->unsharded).second) models.push_back(name);
  }
  return models;
}

// An index must be in the folder itself, as transformers seeks its shards there and not beside it.
Status CheckTransformersWeights(const std::string& name) {
  const std::string path = std::filesystem::path(name).lexically_normal();
  const bool inside = !path.starts_with('/') && !path.starts_with("../");
  if (inside && path.ends_with(kSafetensorsEnding)) return OkStatus();
  if (path.find('/') == std::string::npos && path.ends_with(kIndexEnding)) return OkStatus();
  return Error(Reason::kBadFile,
               "transformers_weights in its config.json is {}, not a .safetensors file beneath the "
               "folder or a .safetensors.index.json in it",
               Quote(name));
}

// The file that each library takes, of those that the folder may be meant for.
FileNames LibraryChoices(const FileNames& names, const ModelConfig& config) {
  auto transformers = FirstPresent(names, {"model.safetensors", "model.safetensors.index.json",
                                           "pytorch_model.bin", "pytorch_model.bin.index.json"});
  if (config.transformers_weights) transformers = config.transformers_weights;
  auto diffusers =
      FirstPresent(names, {"diffusion_pytorch_model.safetensors.index.json",
                           "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin",
                           "diffusion_pytorch_model.bin.index.json"});
  if (transformers && diffusers && config.for_transformers != config.for_diffusers) {
    (config.for_transformers ? diffusers : transformers).reset();
  }
  // transformers applies an adapter to the model beside it only where PEFT is installed.
  const auto peft = HasName(names, "adapter_config.json")
                        ? FirstPresent(names, {"adapter_model.safetensors", "adapter_model.bin"})
                        : std::nullopt;
  FileNames choices;
  for (const auto& choice : {transformers, diffusers, peft}) {
    if (choice && std::ranges::count(choices, *choice) == 0) choices.push_back(*choice);
  }
  return choices;
}

Status SeveralCheckpointsError(const FileNames& candidates) {
  return Error(Reason::kBadFile, "it holds several checkpoints, so name one: {}",
               QuoteNames(candidates));
}

// For a folder in which no library finds safetensors.
StatusOr<std::string> OnlyCheckpoint(const FileNames& names) {
  const FileNames pickles = PicklesIn(names);
  FileNames candidates = SafetensorsCheckpointsIn(names);
  if (std::ranges::any_of(candidates, IsOneOfSeveral)) {
    return Error(Reason::kUnknownFile,
                 "it holds shards ({}), but not their .safetensors.index.json",
                 QuoteNames(candidates));
  }
  if (candidates.empty() && pickles.empty()) candidates = EndingIn(names, {".npy"});
  if (candidates.empty()) candidates = GgufModelsIn(names);
  if (candidates.size() == 1) return candidates.front();
  if (!candidates.empty()) return SeveralCheckpointsError(candidates);
  if (!pickles.empty()) {
    return Error(Reason::kBadFile,
                 "it holds only pickles ({}), which can run code and never load; {}",
                 QuoteNames(pickles), kHowToConvert);
  }
  return Error(Reason::kUnknownFile, "it holds no .safetensors, .gguf or .npy file{}",
               names.empty() ? "" : ", only " + QuoteNames(names));
}

}  // namespace

StatusOr<std::string> ChooseWeights(const FileNames& names, const ModelConfig& config) {
  if (config.transformers_weights) {
    RETURN_IF_ERROR(CheckTransformersWeights(*config.transformers_weights));
  }
  const FileNames choices = LibraryChoices(names, config);
  if (choices.size() > 1) return SeveralCheckpointsError(choices);
  if (!EndingIn(choices, {kSafetensorsEnding, kIndexEnding}).empty()) return choices.front();
  const FileNames others = SafetensorsCheckpointsIn(names);
  if (choices.empty() || others.empty()) return OnlyCheckpoint(names);
  return Error(Reason::kBadFile,
               "its model is in {}, and pickles can run code and never load; {}, or name "
               "another checkpoint: {}",
               Quote(choices.front()), kHowToConvert, QuoteNames(others));
}

bool HasWeights(const FileNames& names) {
  return !EndingIn(names, {kSafetensorsEnding, kIndexEnding, kGgufEnding, ".npy"}).empty() ||
         !PicklesIn(names).empty();
}

bool HasSeveralCheckpoints(const FileNames& names) {
  const auto is_whole = [](const std::string& name) { return !ParseShardName(name); };
  return std::ranges::count_if(EndingIn(names, {kSafetensorsEnding, kIndexEnding}), is_whole) > 1;
}

std::string UnshardedName(const std::string& path) {
  const std::filesystem::path normal = std::filesystem::path(path).lexically_normal();
  const std::string name = normal.filename();
  std::vector<std::string_view> parts = Split(name, '.');
  if (parts.back() != "json") return normal;
  for (const std::string_view part : {"safetensors", "index", "json"}) std::erase(parts, part);
  return normal.parent_path() / Format("{}{}", Join(parts, "."), kSafetensorsEnding);
}

std::string QuoteNames(const FileNames& names) {
  FileNames shown(std::min<std::size_t>(names.size(), 8));
  std::transform(names.begin(), names.begin() + std::ssize(shown), shown.begin(), Quote);
  if (shown.size() < names.size()) shown.push_back(Format("{} in all", names.size()));
  return Join(shown);
}

}  // namespace gpumemd::format
