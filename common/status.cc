#include "common/status.h"

#include <algorithm>
#include <array>
#include <bit>
#include <system_error>

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"

namespace gpumemd {
namespace {

constexpr const char* kReasonPayload = "gpumemd/reason";

struct ReasonEntry {
  Reason reason;
  std::string_view name;
  absl::StatusCode code;
};

using Code = absl::StatusCode;
constexpr auto kReasons = std::to_array<ReasonEntry>({
    {Reason::kUnknown, "UNKNOWN", Code::kUnknown},
    {Reason::kInvalidArgument, "INVALID_ARGUMENT", Code::kInvalidArgument},
    {Reason::kOutOfRange, "OUT_OF_RANGE", Code::kOutOfRange},
    {Reason::kOutOfMemory, "OUT_OF_MEMORY", Code::kResourceExhausted},
    {Reason::kPinningRefused, "PINNING_REFUSED", Code::kResourceExhausted},
    {Reason::kLimitExceeded, "LIMIT_EXCEEDED", Code::kResourceExhausted},
    {Reason::kUnknownDevice, "UNKNOWN_DEVICE", Code::kNotFound},
    {Reason::kUnknownHandle, "UNKNOWN_HANDLE", Code::kNotFound},
    {Reason::kUnknownBundle, "UNKNOWN_BUNDLE", Code::kNotFound},
    {Reason::kOtherDaemon, "OTHER_DAEMON", Code::kFailedPrecondition},
    {Reason::kOtherLease, "OTHER_LEASE", Code::kPermissionDenied},
    {Reason::kLeaseRequired, "LEASE_REQUIRED", Code::kFailedPrecondition},
    {Reason::kLeaseEnded, "LEASE_ENDED", Code::kFailedPrecondition},
    {Reason::kReadOnly, "READ_ONLY", Code::kPermissionDenied},
    {Reason::kBusy, "BUSY", Code::kFailedPrecondition},
    {Reason::kVersionMismatch, "VERSION_MISMATCH", Code::kAborted},
    {Reason::kIncompleteUpload, "INCOMPLETE_UPLOAD", Code::kInvalidArgument},
    {Reason::kAbandoned, "ABANDONED", Code::kAborted},
    {Reason::kCancelled, "CANCELLED", Code::kCancelled},
    {Reason::kDeviceError, "DEVICE_ERROR", Code::kInternal},
    {Reason::kDeviceLost, "DEVICE_LOST", Code::kUnavailable},
    {Reason::kShuttingDown, "SHUTTING_DOWN", Code::kUnavailable},
    {Reason::kUnreachable, "UNREACHABLE", Code::kUnavailable},
    {Reason::kTimeout, "TIMEOUT", Code::kDeadlineExceeded},
    {Reason::kForked, "FORKED", Code::kFailedPrecondition},
    {Reason::kNotLocal, "NOT_LOCAL", Code::kFailedPrecondition},
    {Reason::kUnsupported, "UNSUPPORTED", Code::kUnimplemented},
    {Reason::kSystemError, "SYSTEM_ERROR", Code::kInternal},
    {Reason::kUnauthenticated, "UNAUTHENTICATED", Code::kUnauthenticated},
    {Reason::kPermissionDenied, "PERMISSION_DENIED", Code::kPermissionDenied},
    {Reason::kUnknownFile, "UNKNOWN_FILE", Code::kNotFound},
    {Reason::kBadFile, "BAD_FILE", Code::kInvalidArgument},
    {Reason::kLayoutMismatch, "LAYOUT_MISMATCH", Code::kFailedPrecondition},
});

const ReasonEntry& EntryFor(Reason reason) {
  const auto* entry = std::ranges::find(kReasons, reason, &ReasonEntry::reason);
  return entry == kReasons.end() ? kReasons.front() : *entry;
}

bool IsUtf8(std::string_view text) {
  constexpr std::array<char32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};  // By length.
  for (std::size_t i = 0; i < text.size();) {
    const auto lead = static_cast<unsigned char>(text[i++]);
    const int length = std::countl_one(lead);
    if (length == 0) continue;
    if (length == 1 || length > 4) return false;
    char32_t code = lead & (0x7FU >> length);
    for (int n = 1; n < length; ++n, ++i) {
      if (i == text.size() || (text[i] & 0xC0) != 0x80) return false;
      code = (code << 6) | (text[i] & 0x3F);
    }
    if (code < kSmallest.at(length) || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      return false;
    }
  }
  return true;
}

}  // namespace

Reason ReasonOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kReasonPayload);
  return payload ? ParseReason(std::string(*payload)) : Reason::kUnknown;
}

std::string_view ReasonName(Reason reason) { return EntryFor(reason).name; }

Reason ParseReason(std::string_view name) {
  const auto* entry = std::ranges::find(kReasons, name, &ReasonEntry::name);
  return entry == kReasons.end() ? Reason::kUnknown : entry->reason;
}

absl::Status MakeError(Reason reason, std::string_view message) {
  const ReasonEntry& entry = EntryFor(reason);
  absl::Status status(entry.code, {message.data(), message.size()});
  status.SetPayload(kReasonPayload, absl::Cord(std::string(entry.name)));
  return status;
}

absl::Status SystemError(std::string_view what, int error_number) {
  return Error(Reason::kSystemError, "{}: {}", what, std::system_category().message(error_number));
}

absl::Status Annotate(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  return Error(ReasonOf(status), "{}: {}", context, MessageOf(status));
}

std::string MessageOf(const absl::Status& status) { return std::string(status.message()); }

absl::Status ExpectUtf8(std::string_view what, std::string_view text) {
  if (IsUtf8(text)) return absl::OkStatus();
  return Error(Reason::kInvalidArgument, "{} is not UTF-8: {}", what, Quote(text));
}

std::string Quote(std::string_view text) {
  std::size_t size = std::min<std::size_t>(text.size(), 200);
  // Never cut inside a UTF-8 sequence: messages travel in protobuf strings.
  while (size > 0 && size < text.size() && (text[size] & 0xC0) == 0x80) --size;
  const auto escape = IsUtf8(text) ? absl::Utf8SafeCHexEscape : absl::CHexEscape;
  return fmt::format("\"{}{}\"", escape(std::string(text.substr(0, size))),
                     size < text.size() ? "..." : "");
}

}  // namespace gpumemd
