// Turns a column-parallel weight into a row-parallel one. The shards go from device to device, and
// the whole weight is never in one place on the way.
//
//   reshard [ADDRESS]

#include <gpumemd/client.h>

#include <cstdlib>
#include <iostream>
#include <numeric>
#include <vector>

namespace {

void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << "reshard: " << status.message() << '\n';
  std::exit(EXIT_FAILURE);
}

template <typename T>
T Take(const absl::StatusOr<T>& result) {
  Check(result.status());
  return *result;
}

void Show(const char* title, const gpumemd::ShardedTensor& weight) {
  std::cout << title << ":\n";
  for (const gpumemd::Tensor& shard : weight.shards()) {
    std::cout << "  " << shard.layout.shape()[0] << " x " << shard.layout.shape()[1] << " on "
              << shard.buffer.device() << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  const gpumemd::Client client = Take(gpumemd::Client::Connect(argc > 1 ? argv[1] : ""));

  // Four ranks, dealt out over the GPUs, or over the CPU devices if there is no GPU.
  std::vector<gpumemd::DeviceInfo> devices = Take(client.ListDevices());
  if (!devices.front().is_cpu()) std::erase_if(devices, [](const auto& d) { return d.is_cpu(); });
  std::vector<std::string> ranks(4);
  for (std::size_t i = 0; i < ranks.size(); ++i) ranks[i] = devices[i % devices.size()].id;

  constexpr std::int64_t kRows = 256;
  constexpr std::int64_t kColumns = 512;
  std::vector<float> values(kRows * kColumns);
  std::iota(values.begin(), values.end(), 0.0F);
  const gpumemd::ShardedTensor by_columns = [&] {
    const auto whole =
        Take(gpumemd::Tensor::Allocate(client, gpumemd::Dtype::kF32, {kRows, kColumns}));
    Check(whole.Upload(std::as_bytes(std::span(values))));
    return Take(whole.Shard(1, ranks));
  }();
  Show("Column-parallel", by_columns);

  const gpumemd::ShardedTensor by_rows = Take(by_columns.Reshard(0, ranks));
  Show("Row-parallel", by_rows);

  // Each rank now has whole rows, so one after another they are the original.
  std::vector<float> back(values.size());
  std::span rest = std::as_writable_bytes(std::span(back));
  for (const gpumemd::Tensor& shard : by_rows.shards()) {
    Check(shard.Download(rest.first(shard.layout.size_bytes())));
    rest = rest.subspan(shard.layout.size_bytes());
  }
  if (back != values) Check(absl::DataLossError("the values differ"));
  std::cout << "The values match.\n";
}
