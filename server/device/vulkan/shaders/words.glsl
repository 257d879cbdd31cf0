// What the shaders share: their arguments, as Dispatch has them, and two buffers of words.

#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_control_flow_attributes : require

const uint kThreads = 256;
layout(local_size_x = kThreads) in;

// 1, 2, 4, 8 or 16.
layout(constant_id = 0) const uint kWordBytes = 16;

// Offsets and strides count words. A negative stride wraps around.
struct Axis {
  uint extent;
  uint to;
  uint from;
};

const uint kPushedAxes = 9;

layout(push_constant) uniform Arguments {
  uint to;
  uint from;
  uint count;
  uint rank;
  Axis axes[kPushedAxes];
} arguments;

// The same with all axes, if there are more.
layout(binding = 2) readonly buffer AllArguments {
  uvec4 head;
  Axis all_axes[];
};

layout(binding = 0) writeonly buffer To1 { uint8_t to1[]; };
layout(binding = 0) writeonly buffer To2 { uint16_t to2[]; };
layout(binding = 0) writeonly buffer To4 { uint to4[]; };
layout(binding = 0) writeonly buffer To8 { uvec2 to8[]; };
layout(binding = 0) writeonly buffer To16 { uvec4 to16[]; };
layout(binding = 1) readonly buffer From1 { uint8_t from1[]; };
layout(binding = 1) readonly buffer From2 { uint16_t from2[]; };
layout(binding = 1) readonly buffer From4 { uint from4[]; };
layout(binding = 1) readonly buffer From8 { uvec2 from8[]; };
layout(binding = 1) readonly buffer From16 { uvec4 from16[]; };

uvec4 Load(uint index) {
  if (kWordBytes == 1) return uvec4(uint(from1[index]), 0, 0, 0);
  if (kWordBytes == 2) return uvec4(uint(from2[index]), 0, 0, 0);
  if (kWordBytes == 4) return uvec4(from4[index], 0, 0, 0);
  if (kWordBytes == 8) return uvec4(from8[index], 0, 0);
  return from16[index];
}

void Store(uint index, uvec4 word) {
  if (kWordBytes == 1) to1[index] = uint8_t(word.x);
  if (kWordBytes == 2) to2[index] = uint16_t(word.x);
  if (kWordBytes == 4) to4[index] = word.x;
  if (kWordBytes == 8) to8[index] = word.xy;
  if (kWordBytes == 16) to16[index] = word;
}

// A grid has rows, as one may have only 65,535 workgroups. The last row may be too long.
uint Workgroup() { return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x; }

// Without tiles, a workgroup has a run of words, of which each thread takes this many.
const uint kWordsPerThread = 4;

uint WordOfThread(uint i) {
  return (Workgroup() * kWordsPerThread + i) * kThreads + gl_LocalInvocationIndex;
}

// The offsets in the destination and the source of an index into the axes from `first` on.
uvec2 Locate(uint index, uint first) {
  uvec2 offsets = uvec2(arguments.to, arguments.from);
  for (uint i = first; i < arguments.rank; ++i) {
    Axis axis = arguments.axes[min(i, kPushedAxes - 1)];
    if (i >= kPushedAxes) axis = all_axes[i];
    uint position = index;
    if (i + 1 < arguments.rank) {
      index /= axis.extent;
      position -= index * axis.extent;
    }
    offsets += position * uvec2(axis.to, axis.from);
  }
  return offsets;
}
