// Why a call failed.

#pragma once

#include <cstdint>
#include <string_view>

namespace gpumemd {

// New reasons may be added; one that this library does not know reads as kUnknown.
enum class Reason : std::uint8_t {
  kUnknown,
  kInvalidArgument,
  kOutOfRange,      // An offset or size leaves its buffer.
  kOutOfMemory,     // The device, its limit or the tenant's quota is exhausted.
  kPinningRefused,  // The driver would not page-lock host memory.
  kLimitExceeded,   // One of DaemonInfo::limits would be passed.
  kUnknownDevice,
  kUnknownHandle,  // A handle, stream, event or plan was released or never existed.
  kUnknownBundle,
  kOtherDaemon,  // An object is from another daemon, or from before a restart.
  kOtherLease,   // An object belongs to another client; Retain makes one's own.
  kLeaseRequired,
  kLeaseEnded,        // The client was closed, or was out of reach for longer than its TTL.
  kReadOnly,          // The handle lacks the right to write, or the storage was published.
  kBusy,              // An open upload or a mapping stands in the way.
  kVersionMismatch,   // A bundle's version is not the expected one.
  kIncompleteUpload,  // More or less arrived than was declared.
  kAbandoned,         // The client gave the call up and went on to later ones.
  kCancelled,
  kDeviceError,  // The device refused or failed one operation.
  kDeviceLost,   // A device failed for good; the daemon exits.
  kShuttingDown,
  kUnreachable,  // No daemon answers at the address.
  kTimeout,
  kForked,    // The client was made by the parent of this process.
  kNotLocal,  // Mapping needs the daemon's Unix sockets.
  kUnsupported,
  kSystemError,       // The operating system refused.
  kUnauthenticated,   // Credentials are missing or unknown, or TLS failed.
  kPermissionDenied,  // The role does not allow it, or a file is outside the model roots.
  kUnknownFile,       // A file is missing, or a link to it dangles.
  kBadFile,           // A file is malformed, cut short, of another format, or changed while read.
  kLayoutMismatch,    // A bundle cannot take the addresses of another.
  kSourceFailed,      // A server or another daemon did not deliver, however often it was tried.
};

// The reason as the protocol spells it, such as "OUT_OF_MEMORY".
std::string_view ReasonName(Reason reason);

}  // namespace gpumemd
