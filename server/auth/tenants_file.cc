#include "server/auth/tenants_file.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/ascii.h"
#include "common/size.h"
#include "common/spelling.h"
#include "common/status.h"
#include "server/sources/url.h"

namespace gpumemd::server {
namespace {

using Json = nlohmann::json;

absl::Status Mistake(std::string_view message) { return MakeError(Reason::kBadFile, message); }

absl::StatusOr<Json> ParseJson(const std::string& text) {
  // The library would keep the last of two equal keys, and the first may be the stricter.
  std::vector<std::set<std::string>> keys;
  absl::Status repeated;
  const auto check_keys = [&](int, Json::parse_event_t event, const Json& value) {
    if (event == Json::parse_event_t::object_start) keys.emplace_back();
    if (event == Json::parse_event_t::object_end) keys.pop_back();
    if (event == Json::parse_event_t::key && !keys.back().insert(value).second) {
      repeated = Mistake(fmt::format("the key {} is repeated", Quote(value.get<std::string>())));
    }
    return true;
  };
  try {
    Json json = Json::parse(text, check_keys);
    RETURN_IF_ERROR(repeated);
    return json;
  } catch (const Json::parse_error& error) {
    // Its own message quotes the text, which may be a secret.
    if (error.byte > text.size()) return Mistake("it is not JSON: it ends too soon");
    const std::string_view before = std::string_view(text).substr(0, error.byte - 1);
    return Mistake(fmt::format("it is not JSON: see line {}, column {}",
                               std::ranges::count(before, '\n') + 1,
                               before.size() - before.rfind('\n')));
  } catch (const Json::out_of_range&) {
    return Mistake("a number is too large");
  }
}

absl::Status ExpectObject(const Json& json, const std::vector<std::string>& keys) {
  if (!json.is_object()) return Mistake("it must be an object");
  for (const auto& item : json.items()) {
    if (std::ranges::find(keys, item.key()) == keys.end()) {
      return Mistake(UnknownKey(item.key(), keys));
    }
  }
  return absl::OkStatus();
}

// Reads the value of `key` into `target`, which stays as it is if there is none.
absl::Status ReadKey(const Json& object, const char* key, auto read, auto& target) {
  if (!object.contains(key)) return absl::OkStatus();
  auto value = read(object[key]);
  if (!value.ok()) return Annotate(value.status(), key);
  target = *std::move(value);
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadName(const Json& json) {
  if (json.is_string() && !json.get<std::string>().empty()) return json.get<std::string>();
  return Mistake("it must be a string that is not empty");
}

// With a bundle's name, it must fit one packet to the keeper.
absl::StatusOr<std::string> ReadTenantName(const Json& json) {
  constexpr std::size_t kMaxBytes = 256;
  ASSIGN_OR_RETURN(std::string name, ReadName(json));
  if (name.size() <= kMaxBytes) return name;
  return Mistake(
      fmt::format("it has {} bytes, and at most {} are allowed", name.size(), kMaxBytes));
}

absl::StatusOr<bool> ReadBool(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  return Mistake("it must be true or false");
}

absl::StatusOr<Role> ReadRole(const Json& json) {
  for (const Role role : {Role::kReadOnly, Role::kReadWrite, Role::kAdmin}) {
    if (json == RoleName(role)) return role;
  }
  return Mistake(R"(it must be "read-only", "read-write" or "admin")");
}

absl::StatusOr<std::uint64_t> ReadSize(const Json& json) {
  if (json.is_number_unsigned()) return json.get<std::uint64_t>();
  if (json.is_string()) return ParseSize(json.get<std::string>());
  return Mistake(R"(it must be a size, such as "10GiB")");
}

absl::StatusOr<std::vector<std::string>> ReadRoots(const Json& json) {
  const auto is_root = [](const Json& root) {
    return root.is_string() &&
           (root.get<std::string>().starts_with('/') || IsUrl(root.get<std::string>()));
  };
  if (!json.is_array() || !std::all_of(json.begin(), json.end(), is_root)) {
    return Mistake("it must be an array of absolute paths and URLs");
  }
  auto roots = json.get<std::vector<std::string>>();
  for (const std::string& root : roots) {
    if (IsUrl(root)) RETURN_IF_ERROR(SourceUrl::ParseRoot(root));
  }
  return roots;
}

absl::StatusOr<Sha256> ReadDigest(const Json& json) {
  Sha256 digest{};
  const std::string hex = json.is_string() ? json.get<std::string>() : "";
  if (hex.size() != 2 * digest.size() || !std::ranges::all_of(hex, absl::ascii_isxdigit)) {
    return Mistake("it must be 64 hexadecimal digits, as from `printf %s TOKEN | sha256sum`");
  }
  for (std::size_t i = 0; i < digest.size(); ++i) {
    std::from_chars(&hex[2 * i], &hex[2 * i] + 2, digest[i], 16);
  }
  if (digest == Sha256Of("") || digest == Sha256Of("\n")) {
    return Mistake("it is the SHA-256 of an empty token");
  }
  return digest;
}

absl::StatusOr<std::map<std::string, std::uint64_t>> ReadDeviceSizes(const Json& json) {
  if (!json.is_object()) return Mistake(R"(it must be an object, such as {"cuda:0": "10GiB"})");
  std::map<std::string, std::uint64_t> sizes;
  for (const auto& item : json.items()) {
    const auto size = ReadSize(item.value());
    if (!size.ok()) return Annotate(size.status(), Quote(item.key()));
    sizes[item.key()] = *size;
  }
  return sizes;
}

absl::Status AddCredential(const Json& json, Principal principal, Tenants& tenants) {
  RETURN_IF_ERROR(ExpectObject(json, {"token_sha256", "certificate", "role"}));
  std::optional<Sha256> digest;
  std::optional<std::string> certificate;
  RETURN_IF_ERROR(ReadKey(json, "token_sha256", ReadDigest, digest));
  RETURN_IF_ERROR(ReadKey(json, "certificate", ReadName, certificate));
  RETURN_IF_ERROR(ReadKey(json, "role", ReadRole, principal.role));
  if (digest.has_value() == certificate.has_value()) {
    return Mistake("it must have either token_sha256 or certificate");
  }
  const auto shared = std::make_shared<const Principal>(std::move(principal));
  const bool is_new =
      digest ? tenants.AddToken(*digest, shared) : tenants.AddCertificate(*certificate, shared);
  return is_new ? absl::OkStatus() : Mistake("it is listed twice");
}

absl::Status AddTenant(const Json& json, Principal principal, TenantsFile& file) {
  RETURN_IF_ERROR(ExpectObject(json, {"name", "credentials", "role", "quota", "pinned_quota",
                                      "disk_quota", "model_roots", "may_map", "peer_token_file"}));
  if (!json.contains("name")) return Mistake("it has no name");
  Quota quota;
  RETURN_IF_ERROR(ReadKey(json, "name", ReadTenantName, principal.tenant));
  RETURN_IF_ERROR(ReadKey(json, "role", ReadRole, principal.role));
  RETURN_IF_ERROR(ReadKey(json, "model_roots", ReadRoots, principal.model_roots));
  RETURN_IF_ERROR(ReadKey(json, "may_map", ReadBool, principal.may_map));
  RETURN_IF_ERROR(ReadKey(json, "peer_token_file", ReadName, principal.peer_token_file));
  RETURN_IF_ERROR(ReadKey(json, "quota", ReadDeviceSizes, quota.device_bytes));
  RETURN_IF_ERROR(ReadKey(json, "pinned_quota", ReadSize, quota.pinned_bytes));
  RETURN_IF_ERROR(ReadKey(json, "disk_quota", ReadSize, quota.disk_bytes));
  if (!file.quotas.emplace(principal.tenant, quota).second) return Mistake("it is listed twice");
  file.tenants.AddName(principal);

  const Json credentials = json.value("credentials", Json());
  if (!credentials.is_array()) return Mistake("it must have an array named credentials");
  for (std::size_t i = 0; i < credentials.size(); ++i) {
    RETURN_IF_ERROR(Annotate(AddCredential(credentials[i], principal, file.tenants),
                             fmt::format("credential {}", i + 1)));
  }
  return absl::OkStatus();
}

// By its name if it has one, else by its place.
std::string Describe(const Json& tenant, std::size_t index) {
  const bool named = tenant.contains("name") && tenant["name"].is_string();
  return "tenant " + (named ? Quote(tenant["name"].get<std::string>()) : std::to_string(index + 1));
}

}  // namespace

absl::StatusOr<TenantsFile> ParseTenantsFile(const std::string& text, Principal defaults) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  RETURN_IF_ERROR(ExpectObject(json, {"tenants"}));
  const Json tenants = json.value("tenants", Json());
  if (!tenants.is_array()) return Mistake("it must have an array named tenants");
  defaults.role = Role::kReadWrite;
  TenantsFile file;
  for (std::size_t i = 0; i < tenants.size(); ++i) {
    RETURN_IF_ERROR(Annotate(AddTenant(tenants[i], defaults, file), Describe(tenants[i], i)));
  }
  return file;
}

}  // namespace gpumemd::server
