#include "common/base/ring.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>

namespace gpumemd::ring {

StatusOr<UniqueFd> CreateMemory() {
  UniqueFd file(::memfd_create("gpumemd-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ::ftruncate(file.get(), sizeof(Memory)) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return SystemError("cannot create a ring");
  }
  return file;
}

void Unmapper::operator()(void* data) const { ::munmap(data, size); }

StatusOr<std::unique_ptr<void, Unmapper>> MapShared(int descriptor, std::size_t size) {
  void* data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) return SystemError("cannot map shared memory");
  ::madvise(data, size, MADV_DONTFORK);
  return std::unique_ptr<void, Unmapper>(data, {size});
}

bool Message::Take(std::string_view& rest, std::uint64_t& number) {
  if (rest.size() < sizeof number) return false;
  std::memcpy(&number, rest.data(), sizeof number);
  rest.remove_prefix(sizeof number);
  return true;
}

bool Message::Take(std::string_view& rest, std::string_view& text) {
  std::uint64_t size = 0;
  if (!Take(rest, size) || size > rest.size()) return false;
  text = rest.substr(0, size);
  rest.remove_prefix(size);
  return true;
}

Endpoint::Endpoint(Memory& memory, Side side, int socket)
    : in_(side == Side::kClient ? memory.to_client : memory.to_daemon),
      out_(side == Side::kClient ? memory.to_daemon : memory.to_client),
      socket_(socket) {}

void Endpoint::Wake() {
  if (out_.reader_asleep == 0 || out_.reader_asleep.exchange(0) == 0) return;
  // If the socket is full its reader will wake anyway, and if it is closed Sleep will tell.
  ::send(socket_, kDoorbell.data(), kDoorbell.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

Endpoint::Wakeup Endpoint::Sleep(std::optional<std::chrono::milliseconds> timeout) {
  // This store and the writer's of its header each come before a load of the other, so one of the
  // two sides sees the other's.
  in_.reader_asleep = 1;
  pollfd socket{.fd = socket_, .events = POLLIN | POLLRDHUP};
  if (!HasMessage()) ::poll(&socket, 1, timeout ? static_cast<int>(timeout->count()) : -1);
  in_.reader_asleep = 0;
  if ((socket.revents & ~POLLIN) != 0) return Wakeup::kHangup;
  if (char doorbell = 0; socket.revents != 0) ::recv(socket_, &doorbell, 1, MSG_DONTWAIT);
  return HasMessage() ? Wakeup::kMessage : Wakeup::kNothing;
}

Message Endpoint::Receive() {
  const Queue::Slot& slot = next_slot();
  ++received_;
  const std::uint64_t header = slot.header;
  const std::size_t size = std::min<std::size_t>(header & 0xFFFFFF, body_.size());
  std::memcpy(body_.data(), size <= slot.body.size() ? slot.body.data() : in_.long_body.data(),
              size);
  return {static_cast<Kind>(header >> 24), {body_.data(), size}};
}

}  // namespace gpumemd::ring
