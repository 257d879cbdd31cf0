version: v2
modules:
  - path: .
    excludes: [grpc] # gRPC's own protocol, whose names are not ours to choose.
lint:
  use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC]
breaking:
  use: [FILE] # The strictest: generated code must keep compiling, too.
