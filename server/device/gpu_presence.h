// Whether this process is meant to have a GPU. CUDA cannot tell: it finds none both where there is
// none, and where its library, its kernel module or a device file is missing.

#pragma once

#include <optional>
#include <string>

namespace gpumemd::server {

// The path of an NVIDIA GPU's device file, or else of its PCI function. In a container only the
// device files that it was given count. `root` stands for "/", so that tests can supply it.
std::optional<std::string> FindGpuHardware(const std::string& root = "");

// Whether this value of CUDA_VISIBLE_DEVICES, null if it is unset, asks for no GPU: as "", "-1" or
// "none" do, and as the ordinal or UUID of a GPU that is missing does not.
bool HidesAllGpus(const char* visible_devices);

}  // namespace gpumemd::server
