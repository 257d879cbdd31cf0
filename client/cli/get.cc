// The get command: a bundle as a model's folder, or as a safetensors, GGUF, .npy or plain file.

#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "client/cli/commands.h"
#include "client/cli/file_plan.h"
#include "client/cli/files.h"
#include "client/cli/json.h"
#include "client/cli/progress_bar.h"
#include "client/cli/tensor_reader.h"
#include "client/cli/text.h"
#include "common/size.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

absl::StatusOr<Tensors> Select(const Bundle& bundle, const std::optional<std::string>& only) {
  if (!only) return bundle.tensors();
  ASSIGN_OR_RETURN(Tensor tensor, bundle.Find(*only));
  return Tensors{{*only, std::move(tensor)}};
}

absl::StatusOr<std::string> ChooseFormat(const Bundle& bundle, const Tensors& tensors,
                                         const GetArguments& arguments) {
  if (!arguments.format.empty()) return arguments.format;
  const TensorLayout* const only = tensors.size() == 1 ? &tensors.begin()->second.layout : nullptr;
  const bool is_bytes = only != nullptr && only->dtype() == Dtype::kU8 && only->shape().size() == 1;
  const auto kind = bundle.metadata().find(kKindKey);
  if (is_bytes && kind != bundle.metadata().end() && kind->second == kFileKind) return "raw";
  std::error_code error;
  if (arguments.file.ends_with('/') || std::filesystem::is_directory(arguments.file, error)) {
    return "folder";
  }
  for (const char* format : {"safetensors", "gguf", "npy"}) {
    if (absl::EndsWithIgnoreCase(arguments.file, std::string(".") + format)) return format;
  }
  if (is_bytes) return "raw";
  if (!bundle.files().empty() && !arguments.tensor && arguments.file != "-") return "folder";
  return Error(Reason::kInvalidArgument,
               "{} is not a plain file; end FILE in .safetensors or .npy, or give --format",
               Quote(bundle.info().name));
}

// Writes files, and shows how far they are.
class Writer {
 public:
  explicit Writer(std::uint64_t total) : total_(total) {}

  absl::Status Write(const FilePlan& plan, OutputFile& output) {
    std::uint64_t written = 0;
    const auto write = [&](Bytes bytes) {
      written += bytes.size();
      bar_.Show(done_ += bytes.size(), total_);
      return output.Append(bytes);
    };
    const auto pad_to = [&](std::uint64_t offset) {
      const std::vector<std::byte> zeros(std::min(offset - written, kMiB));
      absl::Status status;
      while (status.ok() && written < offset) {
        status = write(Bytes(zeros).first(std::min(offset - written, kMiB)));
      }
      return status;
    };
    RETURN_IF_ERROR(write(std::as_bytes(std::span(plan.header))));
    TensorReader reader(write);
    for (const auto& [offset, tensor] : plan.tensors) {
      RETURN_IF_ERROR(pad_to(offset));
      RETURN_IF_ERROR(reader.Read(tensor));
    }
    RETURN_IF_ERROR(pad_to(plan.size));
    return output.Commit();
  }

  // For people.
  std::string Finish(const std::string& path) {
    return fmt::format("wrote {} to {}{}", FormatSize(total_), path, bar_.Finish(total_));
  }

 private:
  const std::uint64_t total_;
  std::uint64_t done_ = 0;
  ProgressBar bar_;
};

// These return what to tell people, if anything.
absl::StatusOr<std::string> GetFile(const FilePlan& plan, const std::string& path) {
  ASSIGN_OR_RETURN(const auto output, OutputFile::Create(path));
  Writer writer(plan.size);
  RETURN_IF_ERROR(writer.Write(plan, *output));
  return output->is_standard_output() ? "" : writer.Finish(path);
}

absl::StatusOr<std::string> GetFolder(const Bundle& bundle, const std::string& path) {
  ASSIGN_OR_RETURN(const FolderPlan plan, PlanFolder(bundle));
  std::uint64_t total = 0;
  for (const auto& [name, file] : plan) total += file.size;
  ASSIGN_OR_RETURN(const auto folder, OutputFolder::Create(path));
  Writer writer(total);
  for (const auto& [name, file] : plan) {
    ASSIGN_OR_RETURN(const auto output, folder->Add(name));
    RETURN_IF_ERROR(writer.Write(file, *output));
  }
  folder->Commit();
  return writer.Finish(path);
}

}  // namespace

absl::Status Get(const Context& context, const std::string& name, const GetArguments& arguments) {
  ASSIGN_OR_RETURN(const Bundle bundle, context.client.Open(name));
  ASSIGN_OR_RETURN(const Tensors tensors, Select(bundle, arguments.tensor));
  ASSIGN_OR_RETURN(const std::string format, ChooseFormat(bundle, tensors, arguments));
  if (arguments.tensor && (format == "folder" || format == "gguf")) {
    return Error(Reason::kInvalidArgument, "--tensor needs a safetensors, .npy or raw file");
  }
  std::string summary;
  if (format == "folder") {
    ASSIGN_OR_RETURN(summary, GetFolder(bundle, arguments.file));
  } else {
    ASSIGN_OR_RETURN(const FilePlan plan, PlanFile(bundle, tensors, format));
    ASSIGN_OR_RETURN(summary, GetFile(plan, arguments.file));
  }
  if (!summary.empty()) context.json ? PrintJson(ToJson(bundle.info())) : PrintLine(summary);
  return absl::OkStatus();
}

}  // namespace gpumemd::cli
