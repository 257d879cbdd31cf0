#include "client/core/streaming_copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace gpumemd::core {

#ifdef __SSE2__

namespace {

constexpr std::size_t kLineBytes = 64;
// The prefetcher follows each page on its own, so several at once keep more reads in flight.
constexpr std::size_t kPageBytes = 4096;
constexpr std::size_t kRoundBytes = 4 * kPageBytes;

// `to` must be the start of a cache line.
void StreamLine(std::byte* to, const std::byte* from) {
  for (std::size_t i = 0; i < kLineBytes / sizeof(__m128i); ++i) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i,
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i));
  }
}

}  // namespace

void StreamingCopy(std::byte* to, const std::byte* from, std::size_t size) {
  std::size_t done = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % kLineBytes);
  std::memcpy(to, from, done);
  for (; size - done >= kRoundBytes; done += kRoundBytes) {
    for (std::size_t line = done; line < done + kPageBytes; line += kLineBytes) {
      for (std::size_t page = 0; page < kRoundBytes; page += kPageBytes) {
        StreamLine(to + line + page, from + line + page);
      }
    }
  }
  for (; size - done >= kLineBytes; done += kLineBytes) StreamLine(to + done, from + done);
  _mm_sfence();  // Nothing else orders these stores before the call that announces them.
  std::memcpy(to + done, from + done, size - done);
}

#else

void StreamingCopy(std::byte* to, const std::byte* from, std::size_t size) {
  std::memcpy(to, from, size);
}

#endif

}  // namespace gpumemd::core
