#include "common/base/status.h"

#include <algorithm>
#include <array>
#include <system_error>

namespace gpumemd {
namespace {

// gRPC's status codes.
enum class Code : std::uint8_t {
  kCancelled = 1,
  kUnknown = 2,
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kPermissionDenied = 7,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kAborted = 10,
  kOutOfRange = 11,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
  kUnauthenticated = 16,
};

struct ReasonEntry {
  Reason reason;
  std::string_view name;
  Code code;
};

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
    {Reason::kSourceFailed, "SOURCE_FAILED", Code::kAborted},
});

const ReasonEntry& EntryFor(Reason reason) {
  const auto* entry = std::ranges::find(kReasons, reason, &ReasonEntry::reason);
  return entry == kReasons.end() ? kReasons.front() : *entry;
}

}  // namespace

std::string_view ReasonName(Reason reason) { return EntryFor(reason).name; }

int StatusCodeOf(Reason reason) { return static_cast<int>(EntryFor(reason).code); }

Reason ParseReason(std::string_view name) {
  const auto* entry = std::ranges::find(kReasons, name, &ReasonEntry::name);
  return entry == kReasons.end() ? Reason::kUnknown : entry->reason;
}

Status SystemError(std::string_view what, int error_number) {
  return Error(Reason::kSystemError, "{}: {}", what, std::system_category().message(error_number));
}

Status Annotate(const Status& status, std::string_view context) {
  if (status.ok()) return status;
  return Error(ReasonOf(status), "{}: {}", context, MessageOf(status));
}

Status ExpectUtf8(std::string_view what, std::string_view text) {
  if (IsUtf8(text)) return OkStatus();
  return Error(Reason::kInvalidArgument, "{} is not UTF-8: {}", what, Quote(text));
}

}  // namespace gpumemd
