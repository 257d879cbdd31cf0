#include "server/device/cuda/kernels/image.h"

#ifdef GPUMEMD_FATBIN

asm(".pushsection .rodata\n"
    ".balign 64\n"
    "gpumemd_fatbin: .incbin \"" GPUMEMD_FATBIN
    "\"\n"
    ".popsection");
extern "C" [[gnu::visibility("hidden")]] const char gpumemd_fatbin[];

const void* gpumemd::kernels::Image() { return gpumemd_fatbin; }

#else

const void* gpumemd::kernels::Image() { return nullptr; }

#endif
