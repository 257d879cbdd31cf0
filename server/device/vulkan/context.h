#pragma once

#include <atomic>
#include <memory>
#include <string_view>
#include <utility>

#include "server/device/vulkan/physical_device.h"
#include "server/sync/error_latch.h"

namespace gpumemd::server::vulkan {

// A GPU's one logical device. Everything made in it shares ownership of it, so it is destroyed
// last, and the instance after it. Thread-safe.
class Context {
 public:
  // The loss of the device is also stored in `fault`.
  static absl::StatusOr<std::shared_ptr<Context>> Create(PhysicalDevice gpu,
                                                         std::shared_ptr<ErrorLatch> fault);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context() { vk().DestroyDevice(device_, nullptr); }

  const Instance& vk() const { return *gpu_.instance; }
  VkDevice device() const { return device_; }
  const PhysicalDevice& gpu() const { return gpu_; }

  // Fails once the device is lost.
  absl::Status status() const { return lost_ ? fault_->status() : absl::OkStatus(); }
  // Turns a result into a status. Once the device is lost, that is the status of every result.
  absl::Status Check(VkResult result, std::string_view action);

 private:
  Context(PhysicalDevice gpu, VkDevice device, std::shared_ptr<ErrorLatch> fault)
      : gpu_(std::move(gpu)), device_(device), fault_(std::move(fault)) {}

  const PhysicalDevice gpu_;
  VkDevice device_;
  const std::shared_ptr<ErrorLatch> fault_;
  std::atomic<bool> lost_ = false;
};

// Owns an object of a context, if it is not null.
template <typename Handle, auto Instance::* kDestroy>
class Object {
 public:
  explicit Object(std::shared_ptr<Context> context) : context_(std::move(context)) {}
  Object(Object&& other) noexcept
      : context_(other.context_), handle_(std::exchange(other.handle_, VK_NULL_HANDLE)) {}
  ~Object() { (context_->vk().*kDestroy)(context_->device(), handle_, nullptr); }

  // Creates the object by one of Vulkan's functions that take an allocator.
  template <typename Function, typename Info>
  absl::Status Create(Function Instance::* create, const Info& info, std::string_view action) {
    Handle made = VK_NULL_HANDLE;
    const VkResult result = (context_->vk().*create)(context_->device(), &info, nullptr, &made);
    if (result == VK_SUCCESS) handle_ = made;
    return context_->Check(result, action);
  }

  const Handle& get() const { return handle_; }
  // For a function that leaves it null if it fails.
  Handle* out() { return &handle_; }

 private:
  const std::shared_ptr<Context> context_;
  Handle handle_ = VK_NULL_HANDLE;
};

}  // namespace gpumemd::server::vulkan
