#include "tests/fake_cuda/kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>

#include "server/device/cuda/kernels/direct.h"
#include "server/device/cuda/kernels/packing.h"
#include "server/device/cuda/kernels/tiled.h"
#include "tests/fake_cuda/machine.h"

namespace fake_cuda {
namespace {

namespace kernels = gpumemd::kernels;

// A thread block. Besides bounds and alignment it checks the barriers: a byte of shared memory is
// written once between two of them, and is read only after the next.
class CheckedBlock {
 public:
  explicit CheckedBlock(Grid grid)
      : grid_(grid), shared_(grid.shared_bytes), uses_(grid.shared_bytes) {}

  void Begin(std::uint32_t index) {
    index_ = index;
    Synchronize();
    first_phase_ = phase_;
  }

  std::uint32_t index() const { return index_; }

  template <typename Work>
  void EachThread(Work work) {
    for (std::uint32_t thread = 0; thread < grid_.threads; ++thread) work(thread);
  }
  void Synchronize() { ++phase_; }
  static std::uint32_t CountBits(std::uint32_t word) { return std::popcount(word); }

  template <typename T>
  T Load(std::uint64_t address) {
    T value;
    std::memcpy(&value, Global(address, sizeof value, /*write=*/false), sizeof value);
    return value;
  }
  template <typename T>
  void Store(std::uint64_t address, T value) {
    std::memcpy(Global(address, sizeof value, /*write=*/true), &value, sizeof value);
  }

  template <typename T>
  T Get(std::uint32_t offset) {
    Use& first = UsesOf(offset, sizeof(T)).front();
    Check(first.written >= first_phase_ && first.written < phase_,
          "a kernel reads shared memory that is not ready");
    first.read = phase_;
    T value;
    std::memcpy(&value, &shared_[offset], sizeof value);
    return value;
  }
  template <typename T>
  void Put(std::uint32_t offset, T value) {
    Write(offset, &value, sizeof value, phase_);
  }

  void Fetch(std::uint32_t offset, std::uint64_t address) {
    const auto chunk = Load<kernels::Chunk>(address);
    Write(offset, &chunk, sizeof chunk, kInFlight);
    in_flight_.push_back(offset);
  }
  void AwaitFetches() {
    for (const std::uint32_t offset : in_flight_) {
      for (Use& use : UsesOf(offset, kernels::kChunkBytes)) use.written = phase_;
    }
    in_flight_.clear();
  }

 private:
  static constexpr std::uint32_t kInFlight = -1;
  static constexpr std::uint64_t kPageBytes = 4096;
  static constexpr std::size_t kCachedPages = 61;

  // The last phases in which a byte was used.
  struct Use {
    std::uint32_t read = 0;
    std::uint32_t written = 0;
  };

  // A page that was translated.
  struct Page {
    std::uint64_t address = 0;
    std::byte* data = nullptr;
  };

  static void Check(bool condition, std::string_view what_is_wrong) {
    if (!condition) Require(false, what_is_wrong);
  }

  std::byte* Global(std::uint64_t address, std::size_t size, bool write) {
    Check(address % size == 0, "a kernel makes a misaligned access");
    Page& page = (write ? written_pages_ : read_pages_)[address / kPageBytes % kCachedPages];
    if (page.data == nullptr || address - page.address >= kPageBytes) {
      page.address = address / kPageBytes * kPageBytes;
      int owner = 0;
      page.data = Machine::Get().Translate(page.address, kPageBytes, grid_.device, write, &owner);
      Check(owner >= 0, "a kernel uses host memory");
    }
    return page.data + (address - page.address);
  }

  std::span<Use> UsesOf(std::uint32_t offset, std::size_t size) {
    Check(offset % size == 0 && offset + size <= shared_.size(),
          "a kernel's access to shared memory is misaligned or out of bounds");
    return {&uses_[offset], size};
  }

  void Write(std::uint32_t offset, const void* data, std::size_t size, std::uint32_t phase) {
    for (Use& use : UsesOf(offset, size)) {
      Check(use.read < phase_ && use.written < phase_, "a kernel races in shared memory");
      use.written = phase;
    }
    std::memcpy(&shared_[offset], data, size);
  }

  const Grid grid_;
  std::uint32_t index_ = 0;
  // Counts barriers.
  std::uint32_t phase_ = 0;
  std::uint32_t first_phase_ = 0;
  std::vector<std::byte> shared_;
  std::vector<Use> uses_;
  std::vector<std::uint32_t> in_flight_;
  std::array<Page, kCachedPages> read_pages_;
  std::array<Page, kCachedPages> written_pages_;
};

template <typename Arguments, void (*kKernel)(const Arguments&, CheckedBlock&)>
std::function<void()> Bind(Grid grid, const void* arguments) {
  Require(grid.threads == kernels::kThreads, "a kernel is launched with the wrong block size");
  return [grid, copied = *static_cast<const Arguments*>(arguments)] {
    CheckedBlock block(grid);
    for (std::uint32_t index = 0; index < grid.blocks; ++index) {
      block.Begin(index);
      kKernel(copied, block);
    }
  };
}

using Binder = std::function<void()> (*)(Grid, const void*);

const std::map<std::string, Binder>& Binders() {
// NOLINTBEGIN(bugprone-macro-parentheses): Word is a type.
#define FAKE_CUDA_KERNELS(bytes, Word)                                              \
  {"CopyDirect" #bytes, Bind<kernels::DirectArguments, kernels::CopyDirect<Word>>}, \
      {"CopyTiled" #bytes, Bind<kernels::TiledArguments, kernels::CopyTiled<Word>>},
#define FAKE_CUDA_PACKING_KERNEL(name, function) \
  {#name, Bind<gpumemd::packing::KernelCall, kernels::function>},
  // NOLINTEND(bugprone-macro-parentheses)
  static const auto& binders = *new std::map<std::string, Binder>{
      GPUMEMD_KERNEL_WORDS(FAKE_CUDA_KERNELS) GPUMEMD_PACKING_KERNELS(FAKE_CUDA_PACKING_KERNEL)};
  return binders;
}

}  // namespace

bool HasKernel(const std::string& name) { return Binders().contains(name); }

std::function<void()> BindKernel(const std::string& name, Grid grid, const void* arguments) {
  return Binders().at(name)(grid, arguments);
}

}  // namespace fake_cuda
