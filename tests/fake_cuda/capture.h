// The capture of a graph, in the global mode that frameworks use, as far as other calls can ruin
// it.

#pragma once

#include <cuda.h>

#include <utility>

namespace fake_cuda {

// Guarded by the machine's mutex.
struct Capture {
  static Capture& Get() {
    static Capture capture;
    return capture;
  }

  CUresult Forbid() {
    ruined = ruined || active;
    return active ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
  }
  CUresult ForbidUnlessRelaxed() {
    return thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED ? CUDA_SUCCESS : Forbid();
  }

  static inline thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  bool active = false;
  bool ruined = false;
};

inline CUresult ThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, Capture::thread_mode);
  return CUDA_SUCCESS;
}

inline CUresult StreamBeginCapture(CUstream /*stream*/, CUstreamCaptureMode /*mode*/) {
  Capture::Get() = {.active = true};
  return CUDA_SUCCESS;
}

inline CUresult StreamEndCapture(CUstream /*stream*/, CUgraph* /*graph*/) {
  const bool ruined = std::exchange(Capture::Get(), {}).ruined;
  return ruined ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

}  // namespace fake_cuda
