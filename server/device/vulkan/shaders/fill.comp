// Repeats the four bytes of `from` over `count` bytes from `to`, in step with the buffer's start.

#version 450
#extension GL_GOOGLE_include_directive : require
#include "words.glsl"

void main() {
  const uint end = arguments.to + arguments.count;
  [[unroll]] for (uint i = 0; i < kWordsPerThread; ++i) {
    const uint begin = WordOfThread(i) * 16;
    if (begin >= arguments.to && begin + 16 <= end) {
      to16[begin / 16] = uvec4(arguments.from);
    } else {
      for (uint at = max(begin, arguments.to); at < min(begin + 16, end); ++at) {
        to1[at] = uint8_t(arguments.from >> (at % 4 * 8));
      }
    }
  }
}
