// The C interface of gpumemd's client core, libgpumemd_core.so: all that a client in any language
// does on the daemon's host without gRPC. The client encodes the messages and makes the gRPC calls.
// The core carries calls through shared memory, maps memory, moves bytes through pinned staging,
// reads checkpoints, and keeps a forked child from holding on to the daemon. proto/gpumemd/v1
// documents the messages and metadata that are named here.
//
// - A function that can fail returns null on success, and otherwise an error that the caller must
//   free. It sets its output arguments only on success.
// - Strings end with a zero byte. Pointers that are passed need only stay valid during the call,
//   and those that are returned stay valid as long as their object.
// - All functions are thread-safe, and callbacks run on the calling thread.
// - A `keep_waiting` callback may be null. Otherwise it is called about every 50 ms during a wait,
//   and returning false ends the wait with CANCELLED.
// - The CUDA driver is loaded when GPU memory is first needed. The library installs no signal
//   handler, and its threads block signals. Its fork handler closes only its own descriptors.

#pragma once

// NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GPUMEMD_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors

typedef struct gpumemd_error gpumemd_error;

// Makes an error for a callback to return. `reason` is as the protocol spells it, such as
// "OUT_OF_MEMORY".
GPUMEMD_API gpumemd_error* gpumemd_error_new(const char* reason, const char* message);
GPUMEMD_API const char* gpumemd_error_reason(const gpumemd_error* error);
GPUMEMD_API const char* gpumemd_error_message(const gpumemd_error* error);
GPUMEMD_API void gpumemd_error_free(gpumemd_error* error);

// ---- Sessions: one for each client

typedef struct gpumemd_session gpumemd_session;

// ClientOptions in gpumemd/client.h describes these. A null string, or a negative `tls` or
// `plaintext_token`, comes from the environment: `token_file` from GPUMEMD_TOKEN_FILE, and so on.
typedef struct {
  const char* address;
  const char* token;
  const char* token_file;
  const char* ca;
  const char* cert;
  const char* key;
  const char* server_name;
  int tls;
  int plaintext_token;
  // The longest wait for an answer of the daemon.
  int64_t timeout_ms;
  // Whether calls and transfers may pass through shared memory.
  bool shared_memory;
} gpumemd_session_options;

// Where gRPC should connect, and how. What does not apply is empty.
typedef struct {
  const char* address;
  const char* socket_path;
  const char* host;
  uint16_t port;
  bool tls;
  const char* ca;
  const char* cert;
  const char* key;
  const char* server_name;
} gpumemd_endpoint;

// The size of a buffer that holds any metadata value that the core writes.
#define GPUMEMD_METADATA_BYTES 12288

// Checks the options and reads the token. Connects to nothing yet.
GPUMEMD_API gpumemd_error* gpumemd_session_new(const gpumemd_session_options* options,
                                               gpumemd_session** session);
// Does nothing in a forked child.
GPUMEMD_API void gpumemd_session_free(gpumemd_session* session);
GPUMEMD_API const gpumemd_endpoint* gpumemd_session_endpoint(const gpumemd_session* session);
// Writes the value for the metadata `authorization`, which is empty without a token. A token file
// is read again when it has changed.
GPUMEMD_API void gpumemd_session_authorization(gpumemd_session* session,
                                               char value[GPUMEMD_METADATA_BYTES]);
// Gives the session the token of OpenLeaseResponse; call it for each new lease. `may_map` is that
// of GetInfoResponse.
GPUMEMD_API void gpumemd_session_set_lease(gpumemd_session* session, const char* token,
                                           bool may_map);
// Closes the session's rings and ends their calls. Mappings stay valid.
GPUMEMD_API void gpumemd_session_close(gpumemd_session* session);

// Numbers a new call: returns its number, and writes its `gpumemd-sequence` to `value`. Unless the
// call is urgent, this waits while 256 calls are in flight, and returns 0 if that outlasts
// `wait_ms`.
GPUMEMD_API uint64_t gpumemd_session_begin_call(gpumemd_session* session, int64_t wait_ms,
                                                bool urgent, char value[GPUMEMD_METADATA_BYTES]);
// Says that the reply to a call has come, or has been given up. Repeating it is harmless.
GPUMEMD_API void gpumemd_session_end_call(gpumemd_session* session, uint64_t number);

// Connects to the daemon's Unix socket once. The error tells a missing, a stale and a forbidden
// socket apart, which gRPC's does not.
GPUMEMD_API gpumemd_error* gpumemd_session_probe(gpumemd_session* session);
// Call this in a forked child. It closes gRPC's connections to the daemon, which would keep the
// lease alive after the parent's death, and needs an earlier successful probe to recognize them.
// The core's own sockets are closed by the fork itself.
GPUMEMD_API void gpumemd_session_drop_inherited_sockets(const gpumemd_session* session);

// ---- Calls through a ring in shared memory

// A unary call of the session's lease.
typedef struct {
  const char* method;   // Such as "Memset".
  const void* request;  // Encoded.
  size_t request_size;
  const char* sequence;  // Its `gpumemd-sequence`, or empty.
  int64_t timeout_ms;
  // Receives the encoded response, which is valid only during this callback.
  void (*take)(void* context, const void* response, size_t size);
  bool (*keep_waiting)(void* context);
  void* context;
} gpumemd_call;

// Whether a ring can carry this session's calls of `method` at all.
GPUMEMD_API bool gpumemd_session_may_call(const gpumemd_session* session, const char* method);
// Makes a call through a ring, with the errors that it has over gRPC. After TIMEOUT or CANCELLED it
// may still take effect. If this succeeds without calling `take`, the core has declined: make the
// call over gRPC.
GPUMEMD_API gpumemd_error* gpumemd_session_call(gpumemd_session* session, const gpumemd_call* call);

// ---- Mappings

typedef struct gpumemd_mapping gpumemd_mapping;

// A Tensor message. Strides count elements.
typedef struct {
  const char* name;  // It may hold zero bytes.
  size_t name_size;
  const char* handle;  // An empty tensor needs none.
  int dtype;
  size_t rank;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t offset_bytes;
} gpumemd_tensor;

// The messages of an Export call.
typedef struct {
  uint64_t offset_bytes;
  uint64_t size_bytes;
  uint32_t block;
  uint64_t block_size_bytes;
  uint64_t block_offset_bytes;
} gpumemd_wanted_place;

typedef struct {
  size_t count;
  const char* const* handles;
  const gpumemd_wanted_place* wanted_places;  // Null if there are none.
  bool writable;
} gpumemd_export_request;

typedef struct {
  const char* device;
  const char* device_uuid;
  uint64_t size_bytes;
} gpumemd_exported_block;

typedef struct {
  uint32_t block;
  uint64_t offset_bytes;
  uint64_t size_bytes;
} gpumemd_exported_range;

typedef struct {
  const char* ticket;
  uint64_t lock_offset;
  size_t block_count;
  const gpumemd_exported_block* blocks;
  size_t range_count;
  const gpumemd_exported_range* ranges;
} gpumemd_export_response;

// The client's way to make an Export call over gRPC. What the response points to must stay valid
// until the core calls again or returns. The core frees the error.
typedef struct {
  gpumemd_error* (*call)(void* context, const gpumemd_export_request* request,
                         gpumemd_export_response* response);
  bool (*keep_waiting)(void* context);
  void* context;
} gpumemd_exporter;

typedef struct {
  void* data;          // The element with all indices zero. Null for an empty tensor.
  const char* device;  // As the daemon names it. Empty for an empty tensor.
  int cuda_device;     // This process's ordinal, or -1.
} gpumemd_location;

// Fails, and says why, unless descriptors can pass between the daemon and this process.
GPUMEMD_API gpumemd_error* gpumemd_session_expect_local(gpumemd_session* session);
// Maps tensors, at addresses that do not change until the mapping is freed. It outlives its
// session.
GPUMEMD_API gpumemd_error* gpumemd_mapping_new(gpumemd_session* session,
                                               const gpumemd_tensor* tensors, size_t count,
                                               bool writable, gpumemd_exporter exporter,
                                               gpumemd_mapping** mapping);
// Unmaps, and gives up the addresses. Does nothing in a forked child.
GPUMEMD_API void gpumemd_mapping_free(gpumemd_mapping* mapping);
// Says where a tensor lies. `index` must be an index into the tensors of gpumemd_mapping_new.
GPUMEMD_API gpumemd_location gpumemd_mapping_locate(const gpumemd_mapping* mapping, size_t index);
GPUMEMD_API bool gpumemd_mapping_is_mapped(const gpumemd_mapping* mapping);
// Waits for this process's kernels, and releases the memory but not the addresses.
GPUMEMD_API gpumemd_error* gpumemd_mapping_unmap(gpumemd_mapping* mapping);
// Maps other tensors of the same names at the same addresses, read-only, in place of what is there.
// They may be of any session. LAYOUT_MISMATCH means that they do not fit, and nothing has changed.
GPUMEMD_API gpumemd_error* gpumemd_mapping_remap(gpumemd_mapping* mapping, gpumemd_session* session,
                                                 const gpumemd_tensor* tensors, size_t count,
                                                 gpumemd_exporter exporter);

// ---- The memory of Vulkan devices, which cannot be mapped

typedef struct gpumemd_vulkan_export gpumemd_vulkan_export;

// One VkDeviceMemory of `size` bytes, of which a buffer has `length` from `offset`.
typedef struct {
  int descriptor;  // An opaque file descriptor, which stays the export's.
  uint64_t size;
  uint64_t offset;
  uint64_t length;
} gpumemd_vulkan_allocation;

// Exports a buffer, which the daemon counts as mapped until the export is freed. The export
// outlives its session.
GPUMEMD_API gpumemd_error* gpumemd_vulkan_export_new(gpumemd_session* session, const char* handle,
                                                     bool writable, gpumemd_exporter exporter,
                                                     gpumemd_vulkan_export** made);
GPUMEMD_API void gpumemd_vulkan_export_free(gpumemd_vulkan_export* exported);
// The daemon's id for the buffer's device.
GPUMEMD_API const char* gpumemd_vulkan_export_device(const gpumemd_vulkan_export* exported);
// Gets one of the allocations, which are in the order of the buffer's bytes. Returns false if
// `index` is past the last.
GPUMEMD_API bool gpumemd_vulkan_export_allocation(const gpumemd_vulkan_export* exported,
                                                  size_t index,
                                                  gpumemd_vulkan_allocation* allocation);

// ---- Checkpoints: the same files, by the same rules, as the daemon loads

typedef struct gpumemd_checkpoint gpumemd_checkpoint;

typedef struct {
  const char* key;
  size_t key_size;
  const char* value;
  size_t value_size;
} gpumemd_metadata_entry;

// The tensors are laid out for one buffer, whose bytes are the "image". They have no handles.
typedef struct {
  uint64_t image_bytes;
  size_t tensor_count;
  const gpumemd_tensor* tensors;
  size_t metadata_count;
  const gpumemd_metadata_entry* metadata;
} gpumemd_checkpoint_contents;

// Opens a safetensors, GGUF or .npy file, a sharded checkpoint's index, or a model's folder. Reads
// only headers, and keeps the files open.
GPUMEMD_API gpumemd_error* gpumemd_checkpoint_open(const char* path,
                                                   gpumemd_checkpoint** checkpoint);
// Opens safetensors files that have no index as one checkpoint. Of two tensors with one name, the
// later counts.
GPUMEMD_API gpumemd_error* gpumemd_checkpoint_open_shards(const char* const* paths, size_t count,
                                                          gpumemd_checkpoint** checkpoint);
GPUMEMD_API void gpumemd_checkpoint_free(gpumemd_checkpoint* checkpoint);
GPUMEMD_API const gpumemd_checkpoint_contents* gpumemd_checkpoint_describe(
    const gpumemd_checkpoint* checkpoint);
// Reads part of the image. `offset` is a multiple of 256.
GPUMEMD_API gpumemd_error* gpumemd_checkpoint_read(const gpumemd_checkpoint* checkpoint,
                                                   uint64_t offset, void* out, size_t size);
// Fails if a file has been written since it was opened.
GPUMEMD_API gpumemd_error* gpumemd_checkpoint_expect_unchanged(
    const gpumemd_checkpoint* checkpoint);

// Receives each file's path in its model's folder, and its bytes. Both are valid only during
// `take`.
typedef struct {
  void (*take)(void* context, const char* path, const void* data, size_t size);
  void* context;
} gpumemd_file_sink;

// Reads the files that a bundle keeps beside the checkpoint's tensors.
GPUMEMD_API gpumemd_error* gpumemd_checkpoint_read_side_files(const gpumemd_checkpoint* checkpoint,
                                                              gpumemd_file_sink sink);
// Reads the config, tokenizer and the like of a model's folder, whatever its weights are.
GPUMEMD_API gpumemd_error* gpumemd_folder_read_side_files(const char* path, gpumemd_file_sink sink);
// Sets `stamped` to whether every later write to the file will change its timestamps. A write
// through a memory mapping may not.
GPUMEMD_API gpumemd_error* gpumemd_file_is_stamped(const char* path, bool* stamped);

// ---- Transfers

// A transfer up to this size that the core declines should travel inside one Batch.
#define GPUMEMD_INLINE_BYTES 131072

typedef struct {
  bool is_upload;
  // This process's end of the transfer is the first of these that is not null: an offset in one of
  // the lease's pinned buffers, a checkpoint's image, or ordinary memory.
  const char* pinned_handle;
  uint64_t pinned_offset;
  const gpumemd_checkpoint* checkpoint;
  void* memory;
  // The daemon's end, which must lie within the buffer. The stream may be null.
  const char* handle;
  uint64_t offset;
  uint64_t size;
  const char* stream;
  // A `keep_waiting` callback that is also told the progress.
  bool (*monitor)(void* context, uint64_t done_bytes);
  void* context;
} gpumemd_transfer;

// Moves the bytes through shared memory, and sets `done` when they have arrived. If it succeeds
// with `done` false, the core has declined: make the transfer over gRPC.
GPUMEMD_API gpumemd_error* gpumemd_session_transfer(gpumemd_session* session,
                                                    const gpumemd_transfer* transfer, bool* done);
// Fails with UNSUPPORTED, and says why, if a large transfer would now be declined.
GPUMEMD_API gpumemd_error* gpumemd_session_expect_staging(gpumemd_session* session);
// Releases the staging that no transfer is using, and sets `released` to whether there was any.
// Call it when a pinned allocation fails with OUT_OF_MEMORY.
GPUMEMD_API gpumemd_error* gpumemd_session_release_staging(gpumemd_session* session,
                                                           bool (*keep_waiting)(void* context),
                                                           void* context, bool* released);

// ---- GPUs

// Finds this process's ordinal for the GPU with `uuid`. `device` is the daemon's id for it, which
// errors name.
GPUMEMD_API gpumemd_error* gpumemd_gpu_find(const char* device, const char* uuid, int* ordinal);
// Whether the process has ever mapped GPU memory, and so may have kernels to wait for.
GPUMEMD_API bool gpumemd_gpu_in_use(void);
// Waits for the process's kernels in the current context, and in the primary context of each GPU
// whose memory it has mapped. Like mapping and unmapping, it does not disturb the capture of a CUDA
// graph.
GPUMEMD_API gpumemd_error* gpumemd_gpu_wait(void);
// Copies between any two addresses, after the work of the GPU's legacy default stream.
GPUMEMD_API gpumemd_error* gpumemd_gpu_copy(int ordinal, void* to, const void* from, size_t size);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, readability-identifier-naming)
