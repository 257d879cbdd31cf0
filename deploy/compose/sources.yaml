# Gives the daemon a network, so that it can load from the URLs beneath MODEL_ROOTS, a list with
# commas. It publishes no port. The other variables are passed on if the shell has them.
services:
  daemon:
    network_mode: bridge
    environment:
      GPUMEMD_MODEL_ROOT: /models,${MODEL_ROOTS:?name the URLs to allow, such as hf://Qwen}
      HF_TOKEN:
      HF_ENDPOINT:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
      AWS_REGION:
      AWS_ENDPOINT_URL:
