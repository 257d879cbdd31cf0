// Transposes `count` square tiles in shared memory, so that both ends are read and written in rows.
// The first axis is the destination's innermost, and the second is the source's.

#version 450
#extension GL_GOOGLE_include_directive : require
#include "words.glsl"

// If more than 1, a word of 4 bytes has so many elements, which are adjacent along the innermost
// axis of each end. The extents of the first two axes always count elements.
layout(constant_id = 1) const uint kElementsPerWord = 1;
// In elements.
layout(constant_id = 2) const uint kSide = 64;

const uint kElementBits = 32 / kElementsPerWord;
const uint kParts = (kWordBytes + 3) / 4;
const uint kRowWords = kSide / kElementsPerWord;
const uint kRowsAtOnce = kThreads / kRowWords;
const uint kSteps = kSide / kRowsAtOnce;
// The padding spreads a column over the banks.
const uint kPitch = kRowWords + 1;

// The source's words, by part, by position along the first axis, and then along the second.
shared uint tile[kParts * kSide * kPitch];

uint InTile(uint part, uint row, uint column) { return (part * kSide + row) * kPitch + column; }

void main() {
  uint index = Workgroup();
  if (index >= arguments.count) return;
  const Axis first = arguments.axes[0];
  const Axis second = arguments.axes[1];
  const uvec2 tiles = (uvec2(first.extent, second.extent) + kSide - 1) / kSide;
  const uvec2 corner = uvec2(index % tiles.x, index / tiles.x % tiles.y) * kSide;
  const uvec2 sides = min(uvec2(first.extent, second.extent) - corner, kSide);
  const uvec2 origin = Locate(index / tiles.x / tiles.y, 2);
  const uint top = gl_LocalInvocationIndex / kRowWords;
  const uint column = gl_LocalInvocationIndex % kRowWords;

  // Beyond its edges, a tile repeats its last row and column.
  const uint from = origin.y + (corner.y / kElementsPerWord +
                                min(column, sides.y / kElementsPerWord - 1)) * second.from;
  uvec4 words[kSteps];
  [[unroll]] for (uint i = 0; i < kSteps; ++i) {
    words[i] = Load(from + (corner.x + min(top + i * kRowsAtOnce, sides.x - 1)) * first.from);
  }
  [[unroll]] for (uint i = 0; i < kSteps; ++i) {
    [[unroll]] for (uint part = 0; part < kParts; ++part) {
      tile[InTile(part, top + i * kRowsAtOnce, column)] = words[i][part];
    }
  }
  barrier();

  if (column * kElementsPerWord >= sides.x) return;
  const uint to = origin.x + (corner.x / kElementsPerWord + column) * first.to;
  [[unroll]] for (uint i = 0; i < kSteps; ++i) {
    const uint row = top + i * kRowsAtOnce;
    uvec4 word = uvec4(0);
    [[unroll]] for (uint part = 0; part < kParts; ++part) {
      [[unroll]] for (uint element = 0; element < kElementsPerWord; ++element) {
        const uint read =
            tile[InTile(part, column * kElementsPerWord + element, row / kElementsPerWord)];
        const uint shifted = read >> (row % kElementsPerWord * kElementBits);
        word[part] |= (shifted & (~0u >> (32 - kElementBits))) << (element * kElementBits);
      }
    }
    if (row < sides.y) Store(to + (corner.y + row) * second.to, word);
  }
}
