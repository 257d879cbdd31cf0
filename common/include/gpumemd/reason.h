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
  kUnknownHandle,     // A handle, stream, event or plan was released or never existed.
  kUnknownBundle,     // No bundle has that name.
  kOtherDaemon,       // An object is from another daemon, or from before a restart.
  kOtherLease,        // An object belongs to another client; Retain makes one's own.
  kLeaseRequired,     // The call named no lease.
  kLeaseEnded,        // The client was closed, or was out of reach for longer than its TTL.
  kReadOnly,          // The handle lacks the right to write, or the storage was published.
  kBusy,              // A write in progress, a mapping, a lock or a holder prevents it.
  kVersionMismatch,   // A bundle's version is not the expected one.
  kIncompleteUpload,  // More or less arrived than was declared.
  kAbandoned,         // The client gave the call up and went on to later ones.
  kCancelled,         // The caller stopped the call.
  kDeviceError,       // The device refused or failed one operation.
  kDeviceLost,        // A device failed for good; the daemon exits.
  kShuttingDown,      // The daemon was asked to stop.
  kUnreachable,       // No daemon answers at the address.
  kTimeout,           // A deadline passed, or a transfer or load made no progress.
  kForked,            // The client was made by the parent of this process.
  kNotLocal,          // Mapping needs the daemon's Unix sockets.
  kUnsupported,       // The device, the build or the daemon's release cannot do it.
  kSystemError,       // The operating system refused.
  kUnauthenticated,   // Credentials are missing or unknown, or TLS failed.
  kPermissionDenied,  // The role does not allow it, or a file is outside the model roots.
  kUnknownFile,       // A file is missing, or a link to it dangles.
  kBadFile,           // A file is malformed, cut short, of another format, or changed while read.
  kLayoutMismatch,    // A bundle cannot take the addresses of another.
  kSourceFailed,      // A remote source still failed after all retries.
};

// The reason as the protocol spells it, such as "OUT_OF_MEMORY".
std::string_view ReasonName(Reason reason);

}  // namespace gpumemd
