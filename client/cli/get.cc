// The get command: a bundle as a safetensors, .npy or plain file.

#include <algorithm>
#include <tuple>

#include "absl/strings/match.h"
#include "client/cli/commands.h"
#include "client/cli/files.h"
#include "client/cli/json.h"
#include "client/cli/progress_bar.h"
#include "client/cli/tensor_reader.h"
#include "client/cli/text.h"
#include "common/format/npy.h"
#include "common/format/safetensors.h"
#include "common/size.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

using Selection = std::vector<const Tensors::value_type*>;

// In the order to write them: the widest elements first, which keeps all aligned, and then as they
// lie in memory.
absl::StatusOr<Selection> Select(const Bundle& bundle, const std::optional<std::string>& only) {
  if (only) {
    RETURN_IF_ERROR(bundle.Find(*only));
    return Selection{&*bundle.tensors().find(*only)};
  }
  Selection tensors;
  tensors.reserve(bundle.tensors().size());
  for (const auto& entry : bundle.tensors()) tensors.push_back(&entry);
  std::ranges::sort(tensors, {}, [](const Tensors::value_type* entry) {
    const auto& [buffer, layout] = entry->second;
    return std::tuple(-DtypeBits(layout.dtype()), std::string_view(buffer.handle()),
                      layout.begin_byte(), std::string_view(entry->first));
  });
  return tensors;
}

absl::StatusOr<std::string> ChooseFormat(const Bundle& bundle, const Selection& tensors,
                                         const GetArguments& arguments) {
  if (!arguments.format.empty()) return arguments.format;
  const bool is_bytes = tensors.size() == 1 && tensors[0]->second.layout.dtype() == Dtype::kU8 &&
                        tensors[0]->second.layout.shape().size() == 1;
  const auto kind = bundle.metadata().find(kKindKey);
  if (is_bytes && kind != bundle.metadata().end() && kind->second == kFileKind) return "raw";
  for (const char* format : {"safetensors", "npy"}) {
    if (absl::EndsWithIgnoreCase(arguments.file, std::string(".") + format)) return format;
  }
  if (is_bytes) return "raw";
  return Error(Reason::kInvalidArgument,
               "{} is not a plain file; end FILE in .safetensors or .npy, or give --format",
               Quote(bundle.info().name));
}

absl::StatusOr<std::string> MakeHeader(const Bundle& bundle, const Selection& tensors,
                                       const std::string& format) {
  if (format == "safetensors") {
    std::vector<format::StoredTensor> stored;
    stored.reserve(tensors.size());
    for (const auto* entry : tensors) stored.push_back({entry->first, entry->second.layout});
    Metadata metadata = bundle.metadata();
    metadata.erase(kKindKey);
    return format::MakeSafetensorsHeader(stored, metadata);
  }
  if (tensors.size() != 1) {
    return Error(
        Reason::kInvalidArgument,
        "{} has {} tensors, and the format {} holds one; choose it with --tensor, or write "
        "a .safetensors file",
        Quote(bundle.info().name), tensors.size(), format);
  }
  return format == "npy" ? format::MakeNpyHeader(tensors[0]->second.layout) : std::string();
}

}  // namespace

absl::Status Get(const Context& context, const std::string& name, const GetArguments& arguments) {
  ASSIGN_OR_RETURN(const Bundle bundle, context.client.Open(name));
  ASSIGN_OR_RETURN(const Selection tensors, Select(bundle, arguments.tensor));
  ASSIGN_OR_RETURN(const std::string format, ChooseFormat(bundle, tensors, arguments));
  ASSIGN_OR_RETURN(const std::string header, MakeHeader(bundle, tensors, format));
  std::uint64_t size = header.size();
  for (const auto* entry : tensors) size += entry->second.layout.size_bytes();

  ASSIGN_OR_RETURN(const auto output, OutputFile::Create(arguments.file));
  ProgressBar bar;
  std::uint64_t done = 0;
  const auto write = [&](Bytes bytes) {
    bar.Show(done += bytes.size(), size);
    return output->Append(bytes);
  };
  RETURN_IF_ERROR(write(std::as_bytes(std::span(header))));
  TensorReader reader(write);
  for (const auto* entry : tensors) RETURN_IF_ERROR(reader.Read(entry->second));
  RETURN_IF_ERROR(output->Commit());

  const std::string rate = bar.Finish(size);
  if (!output->is_standard_output()) {
    context.json
        ? PrintJson(ToJson(bundle.info()))
        : PrintLine(fmt::format("wrote {} to {}{}", FormatSize(size), arguments.file, rate));
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::cli
