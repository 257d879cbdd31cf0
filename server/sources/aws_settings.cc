#include "server/sources/aws_settings.h"

#include <algorithm>
#include <filesystem>
#include <pugixml.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/base/environment.h"
#include "common/base/small_file.h"
#include "common/status.h"
#include "server/sources/url.h"

namespace gpumemd::server {
namespace {

// Half of the shortest life that STS gives keys.
constexpr std::chrono::seconds kKeyRenewal(450);

// Adds a section's settings to `profile`, and returns whether the file has that section. Those that
// are indented beneath a key without a value are a service's, and not the profile's.
absl::StatusOr<bool> ReadSection(const std::string& path, const std::vector<std::string>& names,
                                 std::map<std::string, std::string>& profile) {
  if (std::error_code error; !std::filesystem::exists(path, error)) return false;
  ASSIGN_OR_RETURN(const std::string text, ReadSmallFile("the AWS file", path));
  bool found = false;
  bool inside = false;
  std::size_t parent_indent = SIZE_MAX;
  const std::size_t mark = text.starts_with("\xEF\xBB\xBF") ? 3 : 0;
  for (const std::string_view whole : Split(std::string_view(text).substr(mark), '\n')) {
    const std::string_view line = Trim(whole);
    const std::size_t indent = whole.find_first_not_of(" \t");
    const std::size_t equals = line.find('=');
    if (line.starts_with('[')) {
      inside = std::ranges::count(names, Trim(line.substr(1, line.find(']') - 1))) > 0;
      found |= inside;
      parent_indent = SIZE_MAX;
    } else if (inside && equals != std::string_view::npos && indent <= parent_indent &&
               !line.starts_with('#') && !line.starts_with(';')) {
      const std::string_view value = Trim(line.substr(equals + 1));
      profile[ToLower(Trim(line.substr(0, equals)))] = value;
      parent_indent = value.empty() ? indent : SIZE_MAX;
    }
  }
  return found;
}

absl::StatusOr<AwsSettings::Keys> CleanKeys(AwsSettings::Keys keys) {
  ASSIGN_OR_RETURN(keys.id, CleanToken(keys.id, "the AWS access key's id"));
  keys.secret = Trim(keys.secret);
  if (keys.secret.empty())
    return Error(Reason::kInvalidArgument, "the AWS access key lacks its secret");
  if (keys.session_token.empty()) return keys;
  keys.session_token = Trim(keys.session_token);
  if (std::ranges::none_of(keys.session_token, absl::ascii_iscntrl)) return keys;
  return Error(Reason::kInvalidArgument, "the AWS session token has a control character");
}

}  // namespace

absl::StatusOr<std::unique_ptr<AwsSettings>> AwsSettings::Read(HttpSession& session) {
  const std::string name = OrEnvironment({}, "AWS_PROFILE", "default");
  const std::string folder = OrEnvironment({}, "HOME") + "/.aws/";
  const std::string config = OrEnvironment({}, "AWS_CONFIG_FILE", folder + "config");
  const std::string keys = OrEnvironment({}, "AWS_SHARED_CREDENTIALS_FILE", folder + "credentials");
  Profile profile;
  std::vector<std::string> sections = {"profile " + name};
  if (name == "default") sections.push_back(name);
  ASSIGN_OR_RETURN(const bool in_config, ReadSection(config, sections, profile));
  ASSIGN_OR_RETURN(const bool in_keys, ReadSection(keys, {name}, profile));
  if (!in_config && !in_keys && name != "default") {
    return Error(Reason::kInvalidArgument, "the AWS profile {} is in neither {} nor {}",
                 Quote(name), Quote(config), Quote(keys));
  }
  std::unique_ptr<AwsSettings> settings(new AwsSettings(session, std::move(profile)));
  if (IsAwsRegion(settings->region())) return settings;
  return Error(Reason::kInvalidArgument, "{} is no AWS region", Quote(settings->region()));
}

std::string AwsSettings::InProfile(const std::string& key) const {
  const auto found = profile_.find(key);
  return found == profile_.end() ? "" : found->second;
}

std::string AwsSettings::Setting(const char* variable, const std::string& key) const {
  return OrEnvironment({}, variable, InProfile(key));
}

std::string AwsSettings::region() const {
  const std::string region =
      OrEnvironment({}, "AWS_REGION", Setting("AWS_DEFAULT_REGION", "region"));
  return region.empty() ? "us-east-1" : region;
}

std::string AwsSettings::EndpointOf(const std::string& service) const {
  const std::string url = OrEnvironment({}, ("AWS_ENDPOINT_URL_" + service).c_str(),
                                        Setting("AWS_ENDPOINT_URL", "endpoint_url"));
  return std::string(absl::StripSuffix(url, "/"));
}

absl::StatusOr<AwsSettings::Keys> AwsSettings::CurrentKeys() {
  const std::lock_guard lock(mutex_);
  if (const auto now = std::chrono::steady_clock::now(); now >= renewal_due_) {
    ASSIGN_OR_RETURN(keys_, FindKeys());
    renewal_due_ = now + kKeyRenewal;
  }
  return keys_;
}

absl::StatusOr<AwsSettings::Keys> AwsSettings::FindKeys() {
  if (const std::string id = OrEnvironment({}, "AWS_ACCESS_KEY_ID"); !id.empty()) {
    return CleanKeys(
        {id, OrEnvironment({}, "AWS_SECRET_ACCESS_KEY"), OrEnvironment({}, "AWS_SESSION_TOKEN")});
  }
  const std::string token_file = Setting("AWS_WEB_IDENTITY_TOKEN_FILE", "web_identity_token_file");
  if (!token_file.empty()) return AssumeRole(Setting("AWS_ROLE_ARN", "role_arn"), token_file);
  for (const char* key : {"role_arn", "sso_session", "sso_start_url", "credential_process"}) {
    if (!profile_.contains(key)) continue;
    return Error(Reason::kUnsupported,
                 "the AWS profile has {}, and the daemon takes only keys or a web identity", key);
  }
  if (!profile_.contains("aws_access_key_id")) return Keys();
  return CleanKeys({InProfile("aws_access_key_id"), InProfile("aws_secret_access_key"),
                    InProfile("aws_session_token")});
}

absl::StatusOr<AwsSettings::Keys> AwsSettings::AssumeRole(const std::string& role,
                                                          const std::string& token_file) {
  const auto request = [&]() -> absl::StatusOr<HttpRequest> {
    ASSIGN_OR_RETURN(const std::string token,
                     ReadSmallFile("the web identity's token", token_file));
    const std::string endpoint = EndpointOf("STS");
    const std::string name = Setting("AWS_ROLE_SESSION_NAME", "role_session_name");
    return HttpRequest{
        .url = (endpoint.empty() ? "https://" + AwsHost("sts", region()) : endpoint) + '/',
        .form =
            Format("Action=AssumeRoleWithWebIdentity&Version=2011-06-15{}&RoleSessionName={}"
                   "&WebIdentityToken={}",
                   role.empty() ? "" : "&RoleArn=" + EncodeComponent(role),
                   EncodeComponent(name.empty() ? "gpumemd" : name), EncodeComponent(Trim(token))),
        .ca_file = ca_file()};
  };
  const auto explain = [](const HttpExchange& response, const std::string& body) -> absl::Status {
    const AwsError error = AwsError::Parse(body);
    const absl::Status status = ExplainStatusCode(response, error.code);
    const bool may_pass = ReasonOf(status) == Reason::kUnreachable ||
                          error.code == "IDPCommunicationError" || error.code == "Throttling";
    return MakeError(may_pass ? Reason::kUnreachable : Reason::kPermissionDenied,
                     MessageOf(status));
  };
  const auto answer = session_.Fetch(request, explain);
  RETURN_IF_ERROR(Annotate(answer.status(), "cannot assume the role " + Quote(role)));
  pugi::xml_document xml;
  xml.load_buffer(answer->body.data(), answer->body.size());
  const pugi::xml_node keys =
      xml.document_element().child("AssumeRoleWithWebIdentityResult").child("Credentials");
  if (keys.empty()) return Error(Reason::kSourceFailed, "STS answers without keys");
  return CleanKeys({keys.child_value("AccessKeyId"), keys.child_value("SecretAccessKey"),
                    keys.child_value("SessionToken")});
}

std::string AwsHost(const std::string& service, const std::string& region) {
  return Format("{}.{}.amazonaws.com{}", service, region, region.starts_with("cn-") ? ".cn" : "");
}

bool IsAwsRegion(std::string_view text) {
  const auto fits = [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_'; };
  return !text.empty() && text.size() < 64 && std::ranges::all_of(text, fits);
}

AwsError AwsError::Parse(const std::string& body) {
  pugi::xml_document xml;
  xml.load_buffer(body.data(), body.size());
  // STS has it one level deeper than S3.
  const pugi::xml_node error =
      xml.child("Error").empty() ? xml.document_element().child("Error") : xml.child("Error");
  return {error.child_value("Code"), error.child_value("Message"), error.child_value("Region")};
}

}  // namespace gpumemd::server
