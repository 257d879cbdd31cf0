#include <array>

#include "client/python/extension/native.h"

namespace gpumemd::python {
namespace {

using namespace nb::literals;
using OptionalBytes = std::optional<nb::bytes>;

void MakeSession(Session* self, const OptionalBytes& address, const OptionalBytes& token,
                 const OptionalBytes& token_file, const OptionalBytes& ca,
                 const OptionalBytes& cert, const OptionalBytes& key,
                 const OptionalBytes& server_name, std::optional<bool> tls,
                 std::optional<bool> plaintext_token, std::int64_t timeout_ms, bool shared_memory) {
  const auto text = [](const OptionalBytes& value) { return value ? value->c_str() : nullptr; };
  const auto flag = [](std::optional<bool> value) { return value ? static_cast<int>(*value) : -1; };
  const gpumemd_session_options options{
      text(address),     text(token), text(token_file),      text(ca),   text(cert),   text(key),
      text(server_name), flag(tls),   flag(plaintext_token), timeout_ms, shared_memory};
  gpumemd_session* session = nullptr;
  RunNative([&] { return gpumemd_session_new(&options, &session); });
  new (self) Session{{session, gpumemd_session_free}};
}

template <const char* gpumemd_endpoint::* kField>
nb::object EndpointText(const Session& self) {
  return nb::steal(PyUnicode_DecodeFSDefault(gpumemd_session_endpoint(self.core.get())->*kField));
}

std::pair<std::uint64_t, std::string> BeginCall(const Session& self, std::int64_t wait_ms,
                                                bool urgent) {
  std::array<char, GPUMEMD_METADATA_BYTES> text;
  // Giving up the GIL can cost milliseconds, so that is only for a real wait.
  std::uint64_t number = gpumemd_session_begin_call(self.core.get(), 0, urgent, text.data());
  if (number == 0) {
    RunNative([&] {
      number = gpumemd_session_begin_call(self.core.get(), wait_ms, urgent, text.data());
      return nullptr;
    });
  }
  return {number, text.data()};
}

nb::object Call(const Session& self, const char* method, const nb::bytes& request,
                const char* sequence, std::int64_t timeout_ms) {
  struct Context {
    NativeCall call;
    std::optional<std::string> response;
  } context;
  const gpumemd_call call{.method = method,
                          .request = request.data(),
                          .request_size = request.size(),
                          .sequence = sequence,
                          .timeout_ms = timeout_ms,
                          .take =
                              [](void* context, const void* response, std::size_t size) {
                                static_cast<Context*>(context)->response.emplace(
                                    static_cast<const char*>(response), size);
                              },
                          .keep_waiting =
                              [](void* context) {
                                return static_cast<Context*>(context)->call.CallBack(HandleSignals);
                              },
                          .context = &context};
  context.call.Run([&] { return gpumemd_session_call(self.core.get(), &call); });
  if (!context.response) return nb::none();
  return nb::bytes(context.response->data(), context.response->size());
}

bool ReleaseStaging(const Session& self) {
  NativeCall call;
  const auto keep_waiting = [](void* context) {
    return static_cast<NativeCall*>(context)->CallBack(HandleSignals);
  };
  bool released = false;
  call.Run([&] {
    return gpumemd_session_release_staging(self.core.get(), keep_waiting, &call, &released);
  });
  return released;
}

// Adds a monitor that handles signals and reports progress, and runs the transfer. Returns false if
// the core declines it.
bool RunTransfer(const Session& self, gpumemd_transfer transfer, nb::handle progress) {
  NativeCall call;
  auto monitor = [&](std::uint64_t done) {
    return call.CallBack([&] {
      HandleSignals();
      if (!progress.is_none()) progress(done, transfer.size);
    });
  };
  transfer.monitor = [](void* context, std::uint64_t done) {
    return (*static_cast<decltype(monitor)*>(context))(done);
  };
  transfer.context = &monitor;
  bool done = false;
  const auto run = [&] { return gpumemd_session_transfer(self.core.get(), &transfer, &done); };
  call.Run(std::cref(run));
  return done;
}

bool Transfer(const Session& self, bool is_upload, const char* handle, std::uint64_t offset,
              std::uint64_t size, const std::optional<std::string>& stream, nb::handle progress,
              nb::handle memory) {
  gpumemd_transfer transfer{.is_upload = is_upload,
                            .handle = handle,
                            .offset = offset,
                            .size = size,
                            .stream = stream ? stream->c_str() : nullptr};
  nb::ndarray<nb::ro> array;
  if (nb::isinstance<nb::bytes>(memory)) {
    transfer.memory = const_cast<void*>(nb::borrow<nb::bytes>(memory).data());
  } else if (nb::isinstance<nb::tuple>(memory)) {
    std::tie(transfer.pinned_handle, transfer.pinned_offset) =
        std::pair(nb::cast<const char*>(memory[0]), nb::cast<std::uint64_t>(memory[1]));
  } else if (nb::isinstance<Checkpoint>(memory)) {
    const auto checkpoint = nb::cast<const Checkpoint&>(memory).core;
    transfer.checkpoint = checkpoint.get();
    return RunTransfer(self, transfer, progress);
  } else {
    array = nb::cast<nb::ndarray<nb::ro>>(memory, /*convert=*/false);
    transfer.memory = const_cast<void*>(array.data());
  }
  return RunTransfer(self, transfer, progress);
}

// The fast path for a contiguous array without a progress callback, where Python's own checks of
// the arguments would take longer than the transfer. Returns false if the general path is needed.
bool TransferPlainly(const Session& self, bool is_upload, const char* handle,
                     std::uint64_t capacity, nb::handle offset,
                     const std::optional<std::string>& stream, nb::handle memory) {
  gpumemd_transfer transfer{
      .is_upload = is_upload, .handle = handle, .stream = stream ? stream->c_str() : nullptr};
  const auto run = [&]<typename Array>(Array array) {
    if (!nb::try_cast(memory, array, /*convert=*/false)) return false;
    transfer.memory = const_cast<void*>(array.data());
    transfer.size = array.nbytes();
    return transfer.size <= capacity - transfer.offset && RunTransfer(self, transfer, nb::none());
  };
  if (!nb::try_cast(offset, transfer.offset, /*convert=*/false) || transfer.offset > capacity) {
    return false;
  }
  return is_upload ? run(nb::ndarray<nb::ro, nb::c_contig>()) : run(nb::ndarray<nb::c_contig>());
}

template <gpumemd_error* (*kFunction)(gpumemd_session*)>
void CallOnSession(const Session& self) {
  RunNative([&] { return kFunction(self.core.get()); });
}

}  // namespace

void BindSession(nb::module_& module) {
  module.attr("INLINE_BYTES") = GPUMEMD_INLINE_BYTES;
  const auto endpoint = [](const Session& self) {
    return gpumemd_session_endpoint(self.core.get());
  };
  nb::class_<Session>(module, "Session")
      .def("__init__", MakeSession, nb::kw_only(), "address"_a = nb::none(), "token"_a = nb::none(),
           "token_file"_a = nb::none(), "ca"_a = nb::none(), "cert"_a = nb::none(),
           "key"_a = nb::none(), "server_name"_a = nb::none(), "tls"_a = nb::none(),
           "plaintext_token"_a = nb::none(), "timeout_ms"_a, "shared_memory"_a)
      .def_prop_ro("address", EndpointText<&gpumemd_endpoint::address>)
      .def_prop_ro("socket_path", EndpointText<&gpumemd_endpoint::socket_path>)
      .def_prop_ro("host", EndpointText<&gpumemd_endpoint::host>)
      .def_prop_ro("port", [=](const Session& self) { return endpoint(self)->port; })
      .def_prop_ro("tls", [=](const Session& self) { return endpoint(self)->tls; })
      .def_prop_ro("ca", EndpointText<&gpumemd_endpoint::ca>)
      .def_prop_ro("cert", EndpointText<&gpumemd_endpoint::cert>)
      .def_prop_ro("key", EndpointText<&gpumemd_endpoint::key>)
      .def_prop_ro("server_name", EndpointText<&gpumemd_endpoint::server_name>)
      .def("authorization",
           [](const Session& self) {
             std::array<char, GPUMEMD_METADATA_BYTES> text;
             gpumemd_session_authorization(self.core.get(), text.data());
             return nb::str(text.data());
           })
      .def("set_lease",
           [](const Session& self, const char* token, bool may_map) {
             gpumemd_session_set_lease(self.core.get(), token, may_map);
           })
      .def("close", [](const Session& self) { gpumemd_session_close(self.core.get()); })
      .def("begin_call", BeginCall)
      .def("end_call",
           [](const Session& self, std::uint64_t number) {
             gpumemd_session_end_call(self.core.get(), number);
           })
      .def("probe", CallOnSession<gpumemd_session_probe>)
      .def("expect_local", CallOnSession<gpumemd_session_expect_local>)
      .def("expect_staging", CallOnSession<gpumemd_session_expect_staging>)
      .def("drop_inherited_sockets",
           [](const Session& self) { gpumemd_session_drop_inherited_sockets(self.core.get()); })
      .def("release_staging", ReleaseStaging)
      .def("may_call",
           [](const Session& self, const char* method) {
             return gpumemd_session_may_call(self.core.get(), method);
           })
      .def("call", Call)
      .def("transfer_plainly", TransferPlainly, "is_upload"_a, "handle"_a, "capacity"_a,
           "offset"_a.none(), "stream"_a.none(), "memory"_a)
      .def("transfer", Transfer, "is_upload"_a, "handle"_a, "offset"_a, "size"_a, "stream"_a.none(),
           "progress"_a.none(), "memory"_a);
  module.def("keep_for_ever", [](nb::handle object) { object.inc_ref(); });
}

}  // namespace gpumemd::python
