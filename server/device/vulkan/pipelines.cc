#include "server/device/vulkan/pipelines.h"

#include <algorithm>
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

absl::StatusOr<std::shared_ptr<const Pipelines>> Pipelines::Create(
    std::shared_ptr<Context> context) {
  std::shared_ptr<Pipelines> pipelines(new Pipelines(std::move(context)));
  RETURN_IF_ERROR(pipelines->CreateLayout());
  for (const Variant& variant : kVariants) RETURN_IF_ERROR(pipelines->Compile(variant));
  return pipelines;
}

absl::Status Pipelines::CreateLayout() {
  const std::array<VkDescriptorSetLayoutBinding, 2> bindings = {
      {{0, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT},
       {1, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT}}};
  const VkDescriptorSetLayoutCreateInfo set{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
      .flags = VK_DESCRIPTOR_SET_LAYOUT_CREATE_PUSH_DESCRIPTOR_BIT_KHR,
      .bindingCount = bindings.size(),
      .pBindings = bindings.data()};
  RETURN_IF_ERROR(
      set_layout_.Create(&Instance::CreateDescriptorSetLayout, set, "creating a set's layout"));
  const VkPushConstantRange arguments{VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(Dispatch::Arguments)};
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

void Pipelines::Record(VkCommandBuffer commands, const Dispatch& dispatch,
                       const VkDescriptorBufferInfo& to, const VkDescriptorBufferInfo& from) const {
  const Instance& vk = context_->vk();
  const auto index = std::ranges::find(kVariants, dispatch.variant) - kVariants.begin();
  vk.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipelines_.at(index).get());
  const auto write = [](std::uint32_t binding, const VkDescriptorBufferInfo& window) {
    return VkWriteDescriptorSet{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                .dstBinding = binding,
                                .descriptorCount = 1,
                                .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                .pBufferInfo = &window};
  };
  const std::array writes = {write(0, to), write(1, from)};
  vk.CmdPushDescriptorSetKHR(commands, VK_PIPELINE_BIND_POINT_COMPUTE, layout_.get(), 0,
                             writes.size(), writes.data());
  vk.CmdPushConstants(commands, layout_.get(), VK_SHADER_STAGE_COMPUTE_BIT, 0,
                      sizeof dispatch.arguments, &dispatch.arguments);
  constexpr std::uint32_t kLongestRow = 65535;
  const std::uint32_t rows = (dispatch.workgroups + kLongestRow - 1) / kLongestRow;
  vk.CmdDispatch(commands, (dispatch.workgroups + rows - 1) / rows, rows, 1);
}

}  // namespace gpumemd::server::vulkan
