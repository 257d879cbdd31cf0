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

bool Transfer(const Session& self, bool is_upload, const char* handle, std::uint64_t offset,
              std::uint64_t size, const std::optional<std::string>& stream, std::uint64_t write_id,
              nb::handle progress, std::uintptr_t address,
              const std::optional<std::pair<std::string, std::uint64_t>>& pinned,
              const Checkpoint* checkpoint) {
  NativeCall call;
  std::function monitor = [&](std::uint64_t done) {
    return call.CallBack([&] {
      HandleSignals();
      if (!progress.is_none()) progress(done, size);
    });
  };
  const gpumemd_transfer transfer{
      .is_upload = is_upload,
      .pinned_handle = pinned ? pinned->first.c_str() : nullptr,
      .pinned_offset = pinned ? pinned->second : 0,
      .checkpoint = checkpoint != nullptr ? checkpoint->core.get() : nullptr,
      .memory = PointerAt(address),
      .handle = handle,
      .offset = offset,
      .size = size,
      .stream = stream ? stream->c_str() : nullptr,
      .write_id = write_id,
      .monitor =
          [](void* context, std::uint64_t done) {
            return (*static_cast<decltype(monitor)*>(context))(done);
          },
      .context = &monitor};
  bool done = false;
  call.Run([&] { return gpumemd_session_transfer(self.core.get(), &transfer, &done); });
  return done;
}

template <gpumemd_error* (*kFunction)(gpumemd_session*)>
void CallOnSession(const Session& self) {
  RunNative([&] { return kFunction(self.core.get()); });
}

}  // namespace

void BindSession(nb::module_& module) {
  module.attr("INLINE_BYTES") = GPUMEMD_INLINE_BYTES;
  module.attr("SMALLEST_STAGED_BYTES") = GPUMEMD_SMALLEST_STAGED_BYTES;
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
      .def("transfer", Transfer, "is_upload"_a, "handle"_a, "offset"_a, "size"_a, "stream"_a.none(),
           "write_id"_a, "progress"_a.none(), "address"_a = 0, "pinned"_a = nb::none(),
           "checkpoint"_a = nb::none());
  module.def("keep_for_ever", [](nb::handle object) { object.inc_ref(); });
}

}  // namespace gpumemd::python
