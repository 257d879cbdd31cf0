#include "tests/fake_cuda/machine.h"

#include <algorithm>
#include <bit>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <random>
#include <thread>

namespace fake_cuda {
namespace {

Control& OpenControl() {
  const char* path = std::getenv(kControlVariable);
  Control* control = path == nullptr ? new Control : MapControl(path, /*create=*/false);
  Require(control != nullptr, "the control file cannot be mapped");
  return *control;
}

// The entry of `ranges` that starts at or last before `address`.
auto Containing(auto& ranges, CUdeviceptr address) {
  const auto next = ranges.upper_bound(address);
  return next == ranges.begin() ? ranges.end() : std::prev(next);
}

}  // namespace

void Require(bool condition, std::string_view what_is_wrong) {
  if (condition) return;
  std::cerr << "fake CUDA driver: " << what_is_wrong << '\n';
  std::_Exit(kMisuseStatus);
}

Physical::Physical(int device, gpumemd::UniqueFd file, std::size_t size, bool imported)
    : device(device),
      file(std::move(file)),
      size(size),
      imported(imported),
      data(static_cast<std::byte*>(
          ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, this->file.get(), 0))) {
  Require(data != MAP_FAILED, "device memory cannot be mapped");
  Machine::Get().physicals.insert(this);
  if (!imported) Machine::Get().control.device_bytes += size;
}

Physical::~Physical() {
  ::munmap(data, size);
  Machine::Get().physicals.erase(this);
  if (!imported) Machine::Get().control.device_bytes -= size;
}

Machine& Machine::Get() {
  static Machine& machine = *new Machine;
  return machine;
}

Machine::Machine() : control(OpenControl()) {
  for (int device = 0; device < kMaxDevices; ++device) contexts.at(device).device = device;
  std::thread([this] { RunWork(); }).detach();
  Require(std::atexit([] { Get().RequireNothingLeft(); }) == 0, "atexit failed");
}

std::vector<CUcontext>& Machine::ContextStack() {
  thread_local std::vector<CUcontext> stack;
  return stack;
}

CUcontext Machine::Current() {
  Require(!ContextStack().empty(), "no context is current");
  Require(ContextStack().back()->references > 0, "the current context was released");
  return ContextStack().back();
}

CUstream_st& Machine::Use(CUstream stream) {
  Require(streams.contains(stream), "a stream is used that does not exist");
  Require(stream->context == Current(), "a stream is used with the wrong context current");
  return *stream;
}

std::byte* Machine::Translate(CUdeviceptr address, std::size_t size, int device, bool write,
                              int* owner) {
  if (const auto host = Containing(registered, address);
      host != registered.end() && address + size <= host->first + host->second.first) {
    if (owner != nullptr) *owner = -1;
    return std::bit_cast<std::byte*>(address);
  }
  const auto found = Containing(reservations, address);
  Require(found != reservations.end() && address + size <= found->first + found->second.size &&
              found->second.mapped,
          "memory is used that was freed, is not pinned, or never existed");
  Reservation& range = found->second;
  Require(range.access[device] == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ||
              (!write && range.access[device] == CU_MEM_ACCESS_FLAGS_PROT_READ),
          "a device uses memory that it has no access to");
  if (owner != nullptr) *owner = range.mapped->device;
  return range.mapped->data + (address - found->first);
}

void Machine::Enqueue(CUstream_st& stream, CUstream_st::Work work) {
  stream.queue.push_back(std::move(work));
  ++stream.queued;
  changed.notify_all();
}

void Machine::Drain(const std::function<bool(const CUstream_st&)>& which) {
  changed.wait(mutex, [&] {
    return std::ranges::none_of(streams, [&](const auto& entry) {
      return which(*entry.second) && !entry.second->queue.empty();
    });
  });
}

std::uint64_t Machine::BytesOn(int device) const {
  std::uint64_t bytes = 0;
  for (const Physical* memory : physicals) {
    if (memory->device == device && !memory->imported) bytes += memory->size;
  }
  return bytes;
}

void Machine::RequireNoMemory(CUcontext context, std::string_view when) const {
  Require(BytesOn(context->device) == 0, "device memory is left " + std::string(when));
  for (const auto& [address, entry] : registered) {
    Require(entry.second != context, "host memory is still pinned " + std::string(when));
  }
}

void Machine::RunWork() {
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  std::minstd_rand random(std::random_device{}());
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [this] {
      return std::ranges::any_of(streams,
                                 [](const auto& entry) { return !entry.second->queue.empty(); });
    });
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
    lock.lock();
    for (const auto& [key, stream] : streams) {
      for (auto turns = random() % 2 * (random() % 64); turns > 0 && !stream->queue.empty();
           --turns) {
        const CUstream_st::Work& work = stream->queue.front();
        if (control.sticky_error == 0) {
          if (work.memset_value != Control::kNothing && work.memset_value == control.held_value)
            break;
          work.run();
        }
        stream->queue.pop_front();
        ++stream->finished;
      }
    }
    changed.notify_all();
  }
}

void Machine::RequireNothingLeft() {
  const std::lock_guard lock(mutex);
  Require(physicals.empty() && reservations.empty(), "device memory leaked");
  for (const CUctx_st& context : contexts) Require(context.references == 0, "a context leaked");
}

}  // namespace fake_cuda
