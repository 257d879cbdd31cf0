// The C interface of gpumemd's client core: all that a client does on the daemon's host without
// gRPC, for a client in any language. That client encodes the messages and makes the gRPC calls,
// and the core carries calls through shared memory, maps memory, moves bytes through pinned
// staging, reads checkpoints, and keeps a forked child from holding on to the daemon.
// proto/gpumemd/v1 documents the messages and metadata that are named here.
//
// - A function that can fail returns null, or an error that the caller must free.
// - Strings end with a zero byte. Pointers that are passed need only last for the call, and those
//   that are returned last as long as their object.
// - All functions are thread-safe, and callbacks run on the calling thread.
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

// `reason` is as the protocol spells it, such as "OUT_OF_MEMORY".
GPUMEMD_API gpumemd_error* gpumemd_error_new(const char* reason, const char* message);
GPUMEMD_API const char* gpumemd_error_reason(const gpumemd_error* error);
GPUMEMD_API const char* gpumemd_error_message(const gpumemd_error* error);
GPUMEMD_API void gpumemd_error_free(gpumemd_error* error);

// ---- Sessions: one for each client

typedef struct gpumemd_session gpumemd_session;

// docs/cpp.md describes the credentials. A null string or a negative switch comes from the
// environment.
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

// Room for any value of metadata that the core gives.
#define GPUMEMD_METADATA_BYTES 12288

// Connects to nothing yet.
GPUMEMD_API gpumemd_error* gpumemd_session_new(const gpumemd_session_options* options,
                                               gpumemd_session** session);
// Does nothing in a forked child.
GPUMEMD_API void gpumemd_session_free(gpumemd_session* session);
GPUMEMD_API const gpumemd_endpoint* gpumemd_session_endpoint(const gpumemd_session* session);
// The value for `authorization`, or empty. A token's file is read again when it has changed.
GPUMEMD_API void gpumemd_session_authorization(gpumemd_session* session,
                                               char value[GPUMEMD_METADATA_BYTES]);
// Call it after each OpenLease. `may_map` is from GetInfo.
GPUMEMD_API void gpumemd_session_set_lease(gpumemd_session* session, const char* token,
                                           bool may_map);
// Closes the rings, and ends their calls. Mappings stay.
GPUMEMD_API void gpumemd_session_close(gpumemd_session* session);

// Returns the number of a new call, and gives its `gpumemd-sequence`. Unless it is urgent, it waits
// while 256 are in flight, and returns 0 if that outlasts `wait_ms`.
GPUMEMD_API uint64_t gpumemd_session_begin_call(gpumemd_session* session, int64_t wait_ms,
                                                bool urgent, char value[GPUMEMD_METADATA_BYTES]);
// The call is no longer awaited. Repeating it is harmless.
GPUMEMD_API void gpumemd_session_end_call(gpumemd_session* session, uint64_t number);

// Tries the Unix socket, and says what is wrong with it.
GPUMEMD_API gpumemd_error* gpumemd_session_probe(gpumemd_session* session);
// For a forked child, if a probe has succeeded: drops gRPC's sockets to that daemon, which would
// keep a dead parent's lease. The core's own sockets are closed by the fork itself.
GPUMEMD_API void gpumemd_session_drop_inherited_sockets(const gpumemd_session* session);

// ---- Calls through a ring in shared memory

// A unary call of the session's lease.
typedef struct {
  const char* method;   // Such as "Memset".
  const void* request;  // Encoded.
  size_t request_size;
  const char* sequence;  // Its `gpumemd-sequence`, or empty.
  int64_t timeout_ms;
  // Is given the encoded response, which lasts only for the call.
  void (*take)(void* context, const void* response, size_t size);
  // If not null, it is called about every 50 ms, and false ends the wait with CANCELLED.
  bool (*keep_waiting)(void* context);
  void* context;
} gpumemd_call;

// Whether there is any point in trying calls of that method.
GPUMEMD_API bool gpumemd_session_may_call(const gpumemd_session* session, const char* method);
// Has the errors that the call has over gRPC; after TIMEOUT and CANCELLED it may yet run. Or it
// declines, and does not call `take`: the call should then go over gRPC.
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

// Makes an Export call. What the response points to must last until the core next calls or returns.
typedef struct {
  gpumemd_error* (*call)(void* context, const gpumemd_export_request* request,
                         gpumemd_export_response* response);
  // If not null, it is called about every 50 ms while descriptors are awaited, and false ends the
  // wait with CANCELLED.
  bool (*keep_waiting)(void* context);
  void* context;
} gpumemd_exporter;

typedef struct {
  void* data;          // The element with all indices zero. Null for an empty tensor.
  const char* device;  // As the daemon names it. Empty for an empty tensor.
  int cuda_device;     // This process's ordinal, or -1.
} gpumemd_location;

// Fails, saying why, unless descriptors can pass between this process and the daemon.
GPUMEMD_API gpumemd_error* gpumemd_session_expect_local(gpumemd_session* session);
// Maps tensors, at addresses that stay theirs. The mapping outlives its session.
GPUMEMD_API gpumemd_error* gpumemd_mapping_new(gpumemd_session* session,
                                               const gpumemd_tensor* tensors, size_t count,
                                               bool writable, gpumemd_exporter exporter,
                                               gpumemd_mapping** mapping);
// Unmaps, and gives up the addresses. Does nothing in a forked child.
GPUMEMD_API void gpumemd_mapping_free(gpumemd_mapping* mapping);
// `index` is one into the tensors that the mapping was made of.
GPUMEMD_API gpumemd_location gpumemd_mapping_locate(const gpumemd_mapping* mapping, size_t index);
GPUMEMD_API bool gpumemd_mapping_is_mapped(const gpumemd_mapping* mapping);
// Waits for this process's kernels, and lets go of the memory but not of the addresses.
GPUMEMD_API gpumemd_error* gpumemd_mapping_unmap(gpumemd_mapping* mapping);
// Puts the tensors of the same names at the same addresses, read-only, in place of what is there.
// They may be of any session. After LAYOUT_MISMATCH, nothing has changed.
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

// The daemon counts the buffer as mapped until the export is freed. It outlives its session.
GPUMEMD_API gpumemd_error* gpumemd_vulkan_export_new(gpumemd_session* session, const char* handle,
                                                     bool writable, gpumemd_exporter exporter,
                                                     gpumemd_vulkan_export** made);
GPUMEMD_API void gpumemd_vulkan_export_free(gpumemd_vulkan_export* exported);
// As the daemon names it.
GPUMEMD_API const char* gpumemd_vulkan_export_device(const gpumemd_vulkan_export* exported);
// They are in the order of the buffer's bytes. False if `index` is past the last.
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

// Reads only headers, and keeps the files open.
GPUMEMD_API gpumemd_error* gpumemd_checkpoint_open(const char* path,
                                                   gpumemd_checkpoint** checkpoint);
// The same for all tensors of some safetensors files, with no index.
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

// Is given each file's path in its model's folder, and its bytes, which last only for the call.
typedef struct {
  void (*take)(void* context, const char* path, const void* data, size_t size);
  void* context;
} gpumemd_file_sink;

// Reads the files that a bundle keeps beside the checkpoint's tensors.
GPUMEMD_API gpumemd_error* gpumemd_checkpoint_read_side_files(const gpumemd_checkpoint* checkpoint,
                                                              gpumemd_file_sink sink);
// Reads the config, tokenizer and the like of a model's folder, whatever its weights are.
GPUMEMD_API gpumemd_error* gpumemd_folder_read_side_files(const char* path, gpumemd_file_sink sink);
// Whether every write to the file after this call will change its times.
GPUMEMD_API gpumemd_error* gpumemd_file_is_stamped(const char* path, bool* stamped);

// ---- Transfers

// A transfer up to this size that the core declines should travel inside one Batch.
#define GPUMEMD_INLINE_BYTES 131072

typedef struct {
  bool is_upload;
  // This process's end is the first of these that is not null: a byte of one of the lease's pinned
  // buffers, a checkpoint's image, and any memory.
  const char* pinned_handle;
  uint64_t pinned_offset;
  const gpumemd_checkpoint* checkpoint;
  void* memory;
  // The daemon's end, which must lie within the buffer. The stream may be null.
  const char* handle;
  uint64_t offset;
  uint64_t size;
  const char* stream;
  // If not null, it is called about every 50 ms, and false ends the transfer with CANCELLED.
  bool (*monitor)(void* context, uint64_t done_bytes);
  void* context;
} gpumemd_transfer;

// Returns when the bytes have arrived. Or it declines, and leaves `done` false: the transfer
// should then be made of other calls.
GPUMEMD_API gpumemd_error* gpumemd_session_transfer(gpumemd_session* session,
                                                    const gpumemd_transfer* transfer, bool* done);
// Fails with UNSUPPORTED, and says why, if a large transfer would now be declined.
GPUMEMD_API gpumemd_error* gpumemd_session_expect_staging(gpumemd_session* session);
// Gives back the staging that is not in use, for when pinned memory has run out, and tells whether
// there was any. `keep_waiting` is as for a call.
GPUMEMD_API gpumemd_error* gpumemd_session_release_staging(gpumemd_session* session,
                                                           bool (*keep_waiting)(void* context),
                                                           void* context, bool* released);

// ---- GPUs

// This process's ordinal for a GPU. `device` is the daemon's name for it, for the message.
GPUMEMD_API gpumemd_error* gpumemd_gpu_find(const char* device, const char* uuid, int* ordinal);
// Whether the process has ever mapped GPU memory, and so may have kernels to wait for.
GPUMEMD_API bool gpumemd_gpu_in_use(void);
// Waits for the process's kernels in the primary context of each such GPU, and in the current one.
// Like mapping and unmapping, it does not disturb the capture of a CUDA graph.
GPUMEMD_API gpumemd_error* gpumemd_gpu_wait(void);
// Copies between any two addresses, after the work of the GPU's legacy default stream.
GPUMEMD_API gpumemd_error* gpumemd_gpu_copy(int ordinal, void* to, const void* from, size_t size);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, readability-identifier-naming)
