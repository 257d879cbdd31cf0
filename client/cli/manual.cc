#include "client/cli/manual.h"

#include "client/cli/exit_status.h"

namespace gpumemd::cli {
namespace {

constexpr const char* kEnvironment =
    "The address and the credentials default to these variables.\n"
    "GPUMEMD_ADDRESS\t--address\n"
    "GPUMEMD_TOKEN\t--token\n"
    "GPUMEMD_TOKEN_FILE\t--token-file\n"
    "GPUMEMD_TLS\t--tls\n"
    "GPUMEMD_CA\t--ca\n"
    "GPUMEMD_CERT\t--cert\n"
    "GPUMEMD_KEY\t--key\n"
    "GPUMEMD_SERVER_NAME\t--server-name\n"
    "GPUMEMD_PLAINTEXT_TOKEN\t--plaintext-token";

constexpr const char* kExamples =
    "gpumemctl load llama Llama-3.1-8B\tLoads a folder beneath a model root.\n"
    "gpumemctl load --upload llama ./model.safetensors\tLoads a file that only this host has.\n"
    "gpumemctl move llama cpu\tFrees the GPU until `gpumemctl move llama`.\n"
    "source <(gpumemctl completion bash)\tCompletes commands, options and bundles' names.";

}  // namespace

Manual MakeManual() {
  return {.section = 1,
          .sections = {{"Environment", kEnvironment},
                       {"Exit status", kExitHelp},
                       {"Examples", kExamples},
                       {"See also", "gpumemd(8)"}},
          .listings = {{"NAME", "ls --names --timeout 2"}}};
}

}  // namespace gpumemd::cli
