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

}  // namespace gpumemd::format
