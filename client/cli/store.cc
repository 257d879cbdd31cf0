// The commands that move files in and out.

#include <algorithm>

#include "client/cli/commands.h"
#include "client/cli/files.h"
#include "client/cli/output.h"
#include "common/size.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

// A plain file is a bundle of one tensor of bytes; put gives it this name.
constexpr const char* kFileTensor = "data";

absl::StatusOr<Tensor> FileIn(const Bundle& bundle) {
  if (bundle.tensors().size() == 1) {
    const Tensor& tensor = bundle.tensors().begin()->second;
    const TensorLayout& layout = tensor.layout;
    if (layout.dtype() == Dtype::kU8 && layout.shape().size() == 1 && layout.contiguous()) {
      return tensor;
    }
  }
  return Error(Reason::kInvalidArgument,
               "{} is not a plain file, which is one row of U8; `show` lists its {} tensor(s)",
               Quote(bundle.info().name), bundle.tensors().size());
}

// Goes through a window, so that a file may be larger than this process's memory.
absl::Status Save(const Tensor& tensor, OutputFile& output, ProgressBar& bar) {
  const std::uint64_t size = tensor.layout.size_bytes();
  std::vector<std::byte> window(std::min(size, 128 * kMiB));
  for (std::uint64_t done = 0; done < size; done += window.size()) {
    window.resize(std::min(window.size(), size - done));
    const auto show = [&](std::uint64_t part, std::uint64_t) { bar.Show(done + part, size); };
    RETURN_IF_ERROR(tensor.buffer.Download(
        window, {.offset = tensor.layout.offset_bytes() + done, .progress = show}));
    RETURN_IF_ERROR(output.Append(window));
  }
  return output.Commit();
}

}  // namespace

absl::Status Put(const Context& context, const PutArguments& arguments) {
  ASSIGN_OR_RETURN(const InputFile input, InputFile::Open(arguments.file));
  auto bar = std::make_unique<ProgressBar>();
  const auto show = [&bar](std::uint64_t done, std::uint64_t total) { bar->Show(done, total); };
  ASSIGN_OR_RETURN(const Buffer buffer,
                   context.client.Upload(input.bytes(), {.device = arguments.device}, show));
  ASSIGN_OR_RETURN(const BundleInfo info,
                   context.client.Publish(arguments.name, {{kFileTensor, Tensor::Bytes(buffer)}},
                                          {.expected_version = arguments.expected_version}));
  const std::string rate = FormatRate(buffer.size(), bar->elapsed());
  bar.reset();
  context.json
      ? PrintJson(ToJson(info))
      : PrintLine(fmt::format("published {} as version {}: {} on {} at {}", Quote(info.name),
                              info.version, FormatSize(buffer.size()), buffer.device(), rate));
  return absl::OkStatus();
}

absl::Status Get(const Context& context, const std::string& name, const std::string& file) {
  ASSIGN_OR_RETURN(const Bundle bundle, context.client.Open(name));
  ASSIGN_OR_RETURN(const Tensor tensor, FileIn(bundle));
  ASSIGN_OR_RETURN(const auto output, OutputFile::Create(file));
  auto bar = std::make_unique<ProgressBar>();
  RETURN_IF_ERROR(Save(tensor, *output, *bar));
  const std::uint64_t size = tensor.layout.size_bytes();
  const std::string rate = FormatRate(size, bar->elapsed());
  bar.reset();
  if (!output->is_standard_output()) {
    context.json ? PrintJson(ToJson(bundle.info()))
                 : PrintLine(fmt::format("wrote {} to {} at {}", FormatSize(size), file, rate));
  }
  return absl::OkStatus();
}

absl::Status Remove(const Context& context, const std::string& name,
                    std::optional<std::uint64_t> expected_version) {
  RETURN_IF_ERROR(context.client.Unpublish(name, expected_version));
  context.json ? PrintJson({{"name", name}}) : PrintLine("removed " + Quote(name));
  return absl::OkStatus();
}

}  // namespace gpumemd::cli
