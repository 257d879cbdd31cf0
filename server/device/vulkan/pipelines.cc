#include "server/device/vulkan/pipelines.h"

#include <algorithm>
#include <bit>
#include <span>

#include "common/status.h"

namespace gpumemd::server::vulkan {
namespace {

// The SPIR-V of each, as glslang writes it.
constexpr std::uint32_t kFillCode[] = {
#include "fill.spv.inc"
};
constexpr std::uint32_t kContiguousCode[] = {
#include "contiguous.spv.inc"
};
constexpr std::uint32_t kDirectCode[] = {
#include "direct.spv.inc"
};
constexpr std::uint32_t kTiledCode[] = {
#include "tiled.spv.inc"
};

std::span<const std::uint32_t> CodeOf(Shader shader) {
  if (shader == Shader::kFill) return kFillCode;
  if (shader == Shader::kContiguous) return kContiguousCode;
  if (shader == Shader::kDirect) return kDirectCode;
  return kTiledCode;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Pipelines>> Pipelines::Create(std::shared_ptr<Context> context,
                                                                   std::uint32_t memory_type) {
  ASSIGN_OR_RETURN(Segment arguments, Segment::Allocate(context, memory_type, kBlockBytes));
  std::shared_ptr<Pipelines> pipelines(new Pipelines(std::move(context), std::move(arguments)));
  RETURN_IF_ERROR(pipelines->CreateLayout());
  for (const Variant& variant : kVariants) RETURN_IF_ERROR(pipelines->Compile(variant));
  return pipelines;
}

absl::Status Pipelines::CreateLayout() {
  const std::array<VkDescriptorSetLayoutBinding, 3> bindings = {
      {{0, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT},
       {1, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT},
       {2, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT}}};
  const VkDescriptorSetLayoutCreateInfo set{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
      .flags = VK_DESCRIPTOR_SET_LAYOUT_CREATE_PUSH_DESCRIPTOR_BIT_KHR,
      .bindingCount = bindings.size(),
      .pBindings = bindings.data()};
  RETURN_IF_ERROR(
      set_layout_.Create(&Instance::CreateDescriptorSetLayout, set, "creating a set's layout"));
  const VkPushConstantRange arguments{VK_SHADER_STAGE_COMPUTE_BIT, 0, Dispatch::kPushedBytes};
  const VkPipelineLayoutCreateInfo layout{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                          .setLayoutCount = 1,
                                          .pSetLayouts = &set_layout_.get(),
                                          .pushConstantRangeCount = 1,
                                          .pPushConstantRanges = &arguments};
  return layout_.Create(&Instance::CreatePipelineLayout, layout, "creating a pipeline's layout");
}

absl::Status Pipelines::Compile(const Variant& variant) {
  const std::span code = CodeOf(variant.shader);
  const VkShaderModuleCreateInfo source{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                        .codeSize = code.size_bytes(),
                                        .pCode = code.data()};
  Object<VkShaderModule, &Instance::DestroyShaderModule> shader(context_);
  RETURN_IF_ERROR(shader.Create(&Instance::CreateShaderModule, source, "loading a shader"));

  const std::array constants = {variant.word_bytes, variant.elements_per_word, variant.side()};
  constexpr std::array<VkSpecializationMapEntry, 3> kEntries = {{{0, 0, 4}, {1, 4, 4}, {2, 8, 4}}};
  const VkSpecializationInfo specialization{kEntries.size(), kEntries.data(), sizeof constants,
                                            constants.data()};
  const VkComputePipelineCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = shader.get(),
                .pName = "main",
                .pSpecializationInfo = &specialization},
      .layout = layout_.get()};
  return context_->Check(
      context_->vk().CreateComputePipelines(context_->device(), VK_NULL_HANDLE, 1, &info, nullptr,
                                            pipelines_.emplace_back(context_).out()),
      "compiling a shader");
}

VkPipeline Pipelines::Find(const Variant& variant) const {
  return pipelines_.at(std::ranges::find(kVariants, variant) - kVariants.begin()).get();
}

VkDescriptorBufferInfo Pipelines::ArgumentsOf(std::size_t queue) const {
  return {arguments_.buffer(), queue * std::bit_ceil(sizeof(Dispatch::Arguments)),
          sizeof(Dispatch::Arguments)};
}

}  // namespace gpumemd::server::vulkan
