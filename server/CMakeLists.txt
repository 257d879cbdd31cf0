find_package(CURL 7.85 REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(pugixml CONFIG REQUIRED)
find_package(tomlplusplus CONFIG REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

add_subdirectory(keeper)

# Each library links only the one before it. A library has several folders, as each library is
# compiled as one file, and headers take most of the time.
add_subdirectory(device)
target_sources(gpumemd_device PRIVATE log/log.cc sync/parallel.cc sync/wait.cc)
target_link_libraries(gpumemd_device PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog)

add_library(gpumemd_memory STATIC
  tenancy/budget.cc
  ordering/queue.cc ordering/timeline.cc
  memory/arena.cc memory/block_cache.cc memory/block_pool.cc memory/pool_accounts.cc memory/pools.cc
  memory/staging_pool.cc memory/storage.cc)
target_link_libraries(gpumemd_memory PUBLIC gpumemd_device)

add_library(gpumemd_state STATIC
  leases/export.cc leases/holder.cc leases/id.cc leases/lease.cc leases/lease_objects.cc
  leases/lease_table.cc leases/offers.cc leases/open_writes.cc leases/sequencer.cc
  catalogue/activity.cc catalogue/bundle.cc catalogue/bundle_table.cc catalogue/copies.cc
  catalogue/footprint.cc
  persistence/bundle_store.cc persistence/checksum.cc persistence/descriptor_quota.cc
  persistence/disk_accounts.cc persistence/file_io.cc persistence/inherited_mappings.cc
  persistence/keeper_link.cc persistence/keeper_sync.cc persistence/mapping_log.cc
  persistence/own_keeper.cc persistence/record.cc persistence/record_descriptors.cc
  persistence/state_folder.cc persistence/stored_files.cc)
set_source_files_properties(persistence/checksum.cc PROPERTIES
  INCLUDE_DIRECTORIES ${XXHASH_INCLUDE_DIR} COMPILE_OPTIONS -O3 SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(gpumemd_state PUBLIC gpumemd_keeper gpumemd_memory PRIVATE gpumemd_format)

add_library(gpumemd_sources STATIC
  sources/aws_settings.cc sources/backoff.cc sources/http_exchange.cc sources/http_session.cc
  sources/hub.cc sources/private_address.cc sources/remote_file.cc sources/remote_object.cc
  sources/remote_tree.cc sources/s3.cc sources/sha.cc sources/url.cc sources/web_server.cc)
target_link_libraries(gpumemd_sources
  PUBLIC gpumemd_state CURL::libcurl
  PRIVATE gpumemd_format nlohmann_json::nlohmann_json OpenSSL::Crypto pugixml::pugixml)

add_library(gpumemd_tiers STATIC
  transfer/copy_and_memset.cc transfer/download.cc transfer/staging_pipeline.cc transfer/upload.cc
  tiers/chunks.cc tiers/cpu_packer.cc tiers/demotion.cc tiers/disk_tier.cc tiers/evictor.cc
  tiers/gpu_packer.cc tiers/host_tier.cc tiers/packer.cc tiers/scratch.cc tiers/survey.cc
  tiers/waker.cc tiers/write_behind.cc
  peers/arrival.cc peers/bundle_chunks.cc peers/delta.cc peers/delta_cache.cc peers/description.cc
  peers/digest.cc peers/fleet.cc peers/plain_chunk.cc peers/share.cc peers/share_table.cc)
target_link_libraries(gpumemd_tiers PUBLIC gpumemd_sources)

add_library(gpumemd_engine STATIC
  plan/copy_plan.cc plan/layout.cc plan/mover.cc plan/overlap.cc plan/pieces.cc plan/placement.cc
  plan/relay.cc plan/schedule.cc
  engine/caller.cc engine/engine.cc
  operations/buffers.cc operations/bundles.cc operations/checkpoint_io.cc
  operations/checkpoint_source.cc operations/copies.cc operations/exports.cc operations/file_task.cc
  operations/followers.cc operations/listing.cc operations/load.cc operations/move.cc
  operations/peer_source.cc operations/plans.cc operations/preloader.cc operations/publish.cc
  operations/residency.cc operations/streams.cc operations/striped_copy.cc
  dispatch/call.cc dispatch/dispatcher.cc
  transport/ring/ring_connection.cc
  transport/socket/descriptor_service.cc transport/socket/mapping_requests.cc)
target_link_libraries(gpumemd_engine PUBLIC gpumemd_tiers PRIVATE gpumemd_format)

add_library(gpumemd_transport STATIC
  net/acceptor.cc net/listener.cc net/silent_connections.cc net/socket_watch.cc
  net/tcp_connections.cc net/unauthenticated_connections.cc
  auth/authenticator.cc auth/certificates.cc auth/tenants.cc auth/tenants_file.cc
  auth/watched_files.cc
  metrics/metrics.cc metrics/metrics_listener.cc
  transport/peer_dialer.cc transport/server.cc
  transport/grpc/anonymous_calls.cc transport/grpc/bundle_calls.cc transport/grpc/byte_streams.cc
  transport/grpc/cancellation_watch.cc transport/grpc/context.cc transport/grpc/credentials.cc
  transport/grpc/daemon_calls.cc transport/grpc/grpc_log.cc transport/grpc/health.cc
  transport/grpc/outgoing_call.cc transport/grpc/peer_service.cc transport/grpc/service.cc
  transport/grpc/tier_calls.cc
  transport/handlers/encoded_methods.cc transport/handlers/handlers.cc)
# It sets a macro that must come before the first header of OpenSSL.
set_source_files_properties(auth/tenants.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(gpumemd_transport
  PUBLIC gpumemd_engine prometheus-cpp::core
  PRIVATE gpumemd_health_proto gpumemd_peer_proto gpumemd_wire gRPC::grpc++_reflection
          nlohmann_json::nlohmann_json OpenSSL::SSL prometheus-cpp::pull)
if(gRPC_VERSION VERSION_GREATER_EQUAL 1.65) # For grpc_log.cc.
  target_link_libraries(gpumemd_transport
    PRIVATE absl::log_globals absl::log_initialize absl::log_sink_registry)
endif()

add_executable(gpumemd
  config/config_file.cc config/flag_values.cc config/models.cc config/options.cc main.cc)
target_link_libraries(gpumemd
  PRIVATE gpumemd_cli gpumemd_transport tomlplusplus::tomlplusplus)
gpumemd_add_documents(gpumemd 8 "serve the GPU memory of a host over gRPC" docs/daemon.md)
# gRPC allocates a buffer for each read and frees it on another thread. glibc either gives such
# buffers back, to fault them in again, or keeps a peak of them for each thread.
find_library(TCMALLOC tcmalloc_minimal)
if(TCMALLOC AND NOT GPUMEMD_SANITIZE)
  target_link_libraries(gpumemd PRIVATE ${TCMALLOC})
elseif(NOT GPUMEMD_SANITIZE)
  message(NOTICE "tcmalloc was not found: gpumemd will be slower and use more host memory")
endif()
# Reflection needs the service's descriptor, which nothing would pull out of a static library.
target_sources(gpumemd PRIVATE $<TARGET_OBJECTS:gpumemd_proto>)
