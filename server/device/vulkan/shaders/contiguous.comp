// Copies `count` bytes from the byte `from` to the byte `to`, in words of 16 whatever their
// alignment.

#version 450
#extension GL_GOOGLE_include_directive : require
#include "words.glsl"

uvec4 LoadUnaligned(uint offset) {
  uvec4 low = from16[offset / 16];
  if (offset % 16 == 0) return low;
  uvec4 high = from16[offset / 16 + 1];
  if ((offset & 8) != 0) {
    low = uvec4(low.zw, high.xy);
    high.xy = high.zw;
  }
  if ((offset & 4) != 0) {
    low = uvec4(low.yzw, high.x);
    high.x = high.y;
  }
  const uint bits = offset % 4 * 8;
  // In two steps, as a shift by 32 is undefined.
  return (low >> bits) | (uvec4(low.yzw, high.x) << (31 - bits) << 1);
}

void main() {
  const uint end = arguments.to + arguments.count;
  const uint distance = arguments.from - arguments.to;
  [[unroll]] for (uint i = 0; i < kWordsPerThread; ++i) {
    const uint begin = WordOfThread(i) * 16;
    if (begin >= arguments.to && begin + 16 <= end) {
      to16[begin / 16] = LoadUnaligned(begin + distance);
    } else {
      for (uint at = max(begin, arguments.to); at < min(begin + 16, end); ++at) {
        to1[at] = from1[at + distance];
      }
    }
  }
}
