// Moves each of `count` words straight from source to destination, in the destination's order.

#version 450
#extension GL_GOOGLE_include_directive : require
#include "words.glsl"

void main() {
  uint to[kWordsPerThread];
  uvec4 words[kWordsPerThread];
  // All loads come first, so that their latencies overlap.
  [[unroll]] for (uint i = 0; i < kWordsPerThread; ++i) {
    const uvec2 offsets = Locate(min(WordOfThread(i), arguments.count - 1), 0);
    to[i] = offsets.x;
    words[i] = Load(offsets.y);
  }
  [[unroll]] for (uint i = 0; i < kWordsPerThread; ++i) {
    if (WordOfThread(i) < arguments.count) Store(to[i], words[i]);
  }
}
