#include "common/format/model_config.h"

#include "common/base/status.h"
#include "common/format/json_reader.h"
#include "common/format/text.h"

namespace gpumemd::format {

StatusOr<ModelConfig> ReadModelConfig(const Source& source) {
  ASSIGN_OR_RETURN(const std::string text, ReadText(source));
  JsonReader json(text, JsonReader::Dialect::kPython);
  ModelConfig config;
  RETURN_IF_ERROR(json.ReadObject([&](const std::string& key) -> Status {
    if (key == "model_type") config.for_transformers = true;
    if (key == "_class_name") config.for_diffusers = true;
    if (key != "transformers_weights") return json.SkipValue();
    config.transformers_weights.reset();  // Of a repeated key, the last counts.
    if (json.SkipNull()) return OkStatus();
    const auto name = json.ReadString();
    if (name.ok()) config.transformers_weights = *name;
    return Annotate(name.status(), key);
  }));
  RETURN_IF_ERROR(json.ExpectEnd());
  return config;
}

StatusOr<std::vector<std::string>> ReadPipelineComponents(const Source& source) {
  ASSIGN_OR_RETURN(const std::string text, ReadText(source));
  JsonReader json(text, JsonReader::Dialect::kPython);
  std::vector<std::string> components;
  RETURN_IF_ERROR(json.ReadObject([&](std::string key) -> Status {
    if (key.starts_with('_') || !json.NextIs('[')) return json.SkipValue();
    // A component is its library and its class.
    int elements = 0;
    int strings = 0;
    RETURN_IF_ERROR(json.ReadArray([&] {
      ++elements;
      strings += json.NextIs('"') ? 1 : 0;
      return json.SkipValue();
    }));
    if (elements == 2 && strings == 2) components.push_back(std::move(key));
    return OkStatus();
  }));
  RETURN_IF_ERROR(json.ExpectEnd());
  return components;
}

StatusOr<std::vector<std::string>> ReadModulePaths(const Source& source) {
  ASSIGN_OR_RETURN(const std::string text, ReadText(source));
  JsonReader json(text, JsonReader::Dialect::kPython);
  std::vector<std::string> paths;
  RETURN_IF_ERROR(json.ReadArray([&] {
    return json.ReadObject([&](const std::string& key) -> Status {
      if (key != "path") return json.SkipValue();
      ASSIGN_OR_RETURN(std::string path, json.ReadString());
      if (!path.empty()) paths.push_back(std::move(path));
      return OkStatus();
    });
  }));
  RETURN_IF_ERROR(json.ExpectEnd());
  return paths;
}

}  // namespace gpumemd::format
