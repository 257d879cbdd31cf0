// Output for programs. Fields have the protocol's names.

#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "gpumemd/info.h"

namespace gpumemd::cli {

using Json = nlohmann::ordered_json;

// All ASCII, so that it is safe on a terminal too. An indent of -1 gives one line.
std::string FormatJson(const Json& value, int indent);
void PrintJson(const Json& value);

Json ToJson(const BundleInfo& plain);
Json ToJson(const DaemonInfo& plain);
Json ToJson(const DeviceInfo& plain);
Json ToJson(const LeaseInfo& plain);
Json ToJson(const Usage& plain);

template <typename T>
Json ToJson(const std::vector<T>& items) {
  Json json = Json::array();
  for (const T& item : items) json.push_back(ToJson(item));
  return json;
}

}  // namespace gpumemd::cli
