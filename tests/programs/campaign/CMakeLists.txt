add_executable(campaign_client client.cc)
target_link_libraries(campaign_client PRIVATE gpumemd::client)
# It makes and compares all the campaign's bytes.
target_compile_options(campaign_client PRIVATE -O1)
