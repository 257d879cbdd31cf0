#pragma once

#include <memory>
#include <vector>

#include "server/device/vulkan/context.h"
#include "server/device/vulkan/dispatch.h"
#include "server/device/vulkan/segment.h"

namespace gpumemd::server::vulkan {

// The shaders, compiled for one context. Thread-safe.
class Pipelines {
 public:
  // Has the driver compile them all now, so that no copy waits for that.
  static absl::StatusOr<std::shared_ptr<const Pipelines>> Create(std::shared_ptr<Context> context,
                                                                 std::uint32_t memory_type);

  VkPipelineLayout layout() const { return layout_.get(); }
  VkPipeline Find(const Variant& variant) const;
  // Room on the device for arguments that are too long to push, for the queue of this index.
  VkDescriptorBufferInfo ArgumentsOf(std::size_t queue) const;

 private:
  Pipelines(std::shared_ptr<Context> context, Segment arguments)
      : context_(std::move(context)),
        arguments_(std::move(arguments)),
        set_layout_(context_),
        layout_(context_) {}

  absl::Status CreateLayout();
  absl::Status Compile(const Variant& variant);

  const std::shared_ptr<Context> context_;
  const Segment arguments_;
  Object<VkDescriptorSetLayout, &Instance::DestroyDescriptorSetLayout> set_layout_;
  Object<VkPipelineLayout, &Instance::DestroyPipelineLayout> layout_;
  std::vector<Object<VkPipeline, &Instance::DestroyPipeline>> pipelines_;  // As in kVariants.
};

}  // namespace gpumemd::server::vulkan
