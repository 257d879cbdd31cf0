#pragma once

#include <memory>
#include <vector>

#include "server/device/vulkan/context.h"
#include "server/device/vulkan/dispatch.h"

namespace gpumemd::server::vulkan {

// The shaders, compiled for one context. Thread-safe.
class Pipelines {
 public:
  // Has the driver compile them all now, so that no copy waits for that.
  static absl::StatusOr<std::shared_ptr<const Pipelines>> Create(std::shared_ptr<Context> context);

  // `to` and `from` are the windows.
  void Record(VkCommandBuffer commands, const Dispatch& dispatch, const VkDescriptorBufferInfo& to,
              const VkDescriptorBufferInfo& from) const;

 private:
  explicit Pipelines(std::shared_ptr<Context> context)
      : context_(std::move(context)), set_layout_(context_), layout_(context_) {}

  absl::Status CreateLayout();
  absl::Status Compile(const Variant& variant);

  const std::shared_ptr<Context> context_;
  Object<VkDescriptorSetLayout, &Instance::DestroyDescriptorSetLayout> set_layout_;
  Object<VkPipelineLayout, &Instance::DestroyPipelineLayout> layout_;
  std::vector<Object<VkPipeline, &Instance::DestroyPipeline>> pipelines_;  // As in kVariants.
};

}  // namespace gpumemd::server::vulkan
