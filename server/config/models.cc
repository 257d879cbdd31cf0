#include "server/config/models.h"

#include <toml++/toml.h>

#include <filesystem>
#include <map>

#include "common/spelling.h"
#include "common/status.h"
#include "server/sources/url.h"
#include "server/tenancy/principal.h"

namespace gpumemd::server {
namespace {

// Whoever writes the file could have added the root as well.
absl::Status AddOwnRoot(const std::string& source, std::vector<std::string>& roots) {
  if (source.starts_with('/')) roots.push_back(std::filesystem::path(source).parent_path());
  if (!IsUrl(source)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const SourceUrl url, SourceUrl::Parse(source));
  roots.push_back(
      SourceUrl{url.scheme, url.authority, url.path.substr(0, url.path.rfind('/') + 1)}.ToString());
  return absl::OkStatus();
}

absl::StatusOr<DeclaredModel> ParseModel(const toml::table& table, std::vector<std::string> roots) {
  std::map<std::string, std::string> values = {{"name", ""},   {"source", ""},
                                               {"device", ""}, {"load", "open"},
                                               {"follow", ""}, {"tenant", Principal().tenant}};
  for (const auto& [key, value] : table) {
    const auto known = values.find(std::string(key.str()));
    if (known == values.end()) return MakeError(Reason::kBadFile, UnknownKey(key, KeysOf(values)));
    if (known->first == "follow") {
      if (value.is_boolean()) continue;
      return Error(Reason::kBadFile, "follow must be true or false");
    }
    known->second = value.value_exact<std::string>().value_or("");
    if (known->second.empty()) {
      return Error(Reason::kBadFile, "{} must be a string that is not empty", known->first);
    }
  }
  if (values["name"].empty() || values["source"].empty()) {
    return Error(Reason::kBadFile, "a model needs a name and a source");
  }
  RETURN_IF_ERROR(ValidateBundleName(values["name"]));
  using enum DeclaredModel::Load;
  const std::map<std::string, DeclaredModel::Load> loads = {
      {"open", kOnOpen}, {"start", kAtStart}, {"locked", kLocked}};
  if (!loads.contains(values["load"])) {
    return Error(Reason::kBadFile, R"(load must be "open", "start" or "locked")");
  }
  const bool follow = table["follow"].value_or(false);
  if (follow && !values["source"].starts_with("gpumemd://")) {
    return Error(Reason::kBadFile, "only a gpumemd:// source can be followed");
  }
  RETURN_IF_ERROR(AddOwnRoot(values["source"], roots));
  return DeclaredModel{{values["tenant"], values["name"]}, values["source"], values["device"],
                       loads.at(values["load"]),           follow,           std::move(roots)};
}

}  // namespace

absl::StatusOr<std::vector<DeclaredModel>> ParseModels(
    const std::string& text, const std::string& path, const std::vector<std::string>& model_roots) {
  const auto at = [&path](const toml::source_region& source, const absl::Status& status) {
    return Annotate(status, fmt::format("{}:{}", path, source.begin.line));
  };
  toml::table file;
  try {
    file = toml::parse(text);
  } catch (const toml::parse_error& error) {
    return at(error.source(), MakeError(Reason::kBadFile, error.description()));
  }
  std::vector<DeclaredModel> models;
  const toml::node* tables = file.get("model");
  if (tables == nullptr) return models;
  if (!tables->is_array_of_tables()) {
    return at(tables->source(), Error(Reason::kBadFile, "each model is a table under [[model]]"));
  }
  for (const toml::node& table : *tables->as_array()) {
    auto model = ParseModel(*table.as_table(), model_roots);
    if (!model.ok()) return at(table.source(), model.status());
    if (std::ranges::count(models, model->key, &DeclaredModel::key) > 0) {
      return at(table.source(),
                Error(Reason::kBadFile, "{} is declared twice", Quote(model->key.name)));
    }
    models.push_back(*std::move(model));
  }
  return models;
}

}  // namespace gpumemd::server
