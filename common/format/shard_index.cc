#include "common/format/shard_index.h"

#include <optional>
#include <unordered_set>

#include "common/base/status.h"
#include "common/format/json_reader.h"
#include "common/format/text.h"

namespace gpumemd::format {
namespace {

Status ReadWeightMap(JsonReader& json, ShardIndex& index) {
  std::unordered_set<std::string> tensors;
  return json.ReadObject([&](std::string tensor) -> Status {
    if (!tensors.insert(tensor).second) {
      return Error(Reason::kBadFile, "{} is given twice", Quote(tensor));
    }
    ASSIGN_OR_RETURN(std::string shard, json.ReadString());
    index[std::move(shard)].insert(std::move(tensor));
    if (tensors.size() > kMaxTensors || index.size() > kMaxShards) {
      return Error(Reason::kBadFile, "it names more than {} tensors or {} shards", kMaxTensors,
                   kMaxShards);
    }
    return OkStatus();
  });
}

}  // namespace

StatusOr<ShardIndex> ReadShardIndex(const Source& source) {
  ASSIGN_OR_RETURN(const std::string text, ReadText(source));
  JsonReader json(text, JsonReader::Dialect::kPython);
  std::optional<ShardIndex> index;
  RETURN_IF_ERROR(json.ReadObject([&](const std::string& key) {
    if (key != "weight_map") return json.SkipValue();
    if (index) return Error(Reason::kBadFile, "weight_map is given twice");
    return Annotate(ReadWeightMap(json, index.emplace()), key);
  }));
  RETURN_IF_ERROR(json.ExpectEnd());
  if (!index) {
    return Error(Reason::kBadFile, "it is JSON, but no checkpoint's index: it has no weight_map");
  }
  return *std::move(index);
}

std::string MakeShardIndex(const std::vector<std::string>& tensors, std::string_view file) {
  std::vector<std::string> entries;
  entries.reserve(tensors.size());
  for (const std::string& tensor : tensors) {
    entries.push_back(JsonString(tensor) + ':' + JsonString(file));
  }
  return R"({"metadata":{},"weight_map":{)" + Join(entries, ",") + "}}";
}

}  // namespace gpumemd::format
