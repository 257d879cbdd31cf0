// Sends a file to a daemon's default device, works on it there, brings it back and compares.
//
//   round_trip FILE [ADDRESS]

#include <gpumemd/client.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iomanip>
#include <iostream>
#include <vector>

namespace {

[[noreturn]] void Fail(const std::string& message) {
  std::cerr << "round_trip: " << message << '\n';
  std::exit(EXIT_FAILURE);
}

void Check(const absl::Status& status) {
  if (!status.ok()) Fail(std::string(status.message()));
}

template <typename T>
T Take(const absl::StatusOr<T>& result) {
  Check(result.status());
  return *result;
}

void Step(const char* name, std::size_t bytes, const std::function<absl::Status()>& work) {
  const auto start = std::chrono::steady_clock::now();
  Check(work());
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  std::cout << std::fixed << std::setprecision(2) << "  " << std::left << std::setw(20) << name
            << std::right << std::setw(10) << time.count() * 1e3 << " ms" << std::setw(10)
            << static_cast<double>(bytes) / time.count() / 1e9 << " GB/s\n";
}

std::vector<std::byte> ReadFile(const std::string& path) {
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path, error);
  if (error) Fail("cannot read " + path + ": " + error.message());
  std::vector<std::byte> bytes(size);
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(bytes.data()), static_cast<std::streamsize>(size))) {
    Fail("cannot read " + path);
  }
  return bytes;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) Fail("usage: round_trip FILE [ADDRESS]");
  const std::vector<std::byte> file = ReadFile(argv[1]);
  const std::size_t size = file.size();

  const gpumemd::Client client = Take(gpumemd::Client::Connect(argc == 3 ? argv[2] : ""));
  const gpumemd::DeviceInfo device = Take(client.ListDevices()).front();
  std::cout << argv[1] << " (" << size << " bytes) goes to " << device.id << " (" << device.name
            << ") through " << client.address() << '\n';

  // The copy lands between two margins, which must keep what the memset wrote.
  constexpr std::size_t kMargin = 4096;
  constexpr std::byte kFill{0xA5};
  const gpumemd::Buffer original = Take(client.Allocate(size));
  const gpumemd::Buffer framed = Take(client.Allocate(size + (2 * kMargin)));
  std::vector<std::byte> back(framed.size());
  Check(client.Synchronize());

  Step("upload", size, [&] { return original.Upload(file); });
  Step("memset", back.size(),
       [&] { return framed.Memset(std::to_integer<int>(kFill), {.wait = true}); });
  Step("copy, synchronize", size, [&] {
    Check(framed.CopyFrom(original, {.offset = kMargin}));
    return client.Synchronize();
  });
  Step("download", back.size(), [&] { return framed.Download(back); });

  const std::span result(back);
  if (!std::ranges::equal(result.subspan(kMargin, size), file) ||
      std::ranges::count(result.first(kMargin), kFill) != kMargin ||
      std::ranges::count(result.last(kMargin), kFill) != kMargin) {
    Fail("the bytes differ");
  }
  std::cout << "The bytes match.\n";
}
