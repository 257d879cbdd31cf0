// The keys of a call's metadata, which service.proto documents.

#pragma once

namespace gpumemd {

inline constexpr const char* kAuthorizationKey = "authorization";
inline constexpr const char* kLeaseKey = "gpumemd-lease";
inline constexpr const char* kSequenceKey = "gpumemd-sequence";
inline constexpr const char* kReasonKey = "gpumemd-reason";

}  // namespace gpumemd
