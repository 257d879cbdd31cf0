# cmake -DSOURCE=FILE -DASYNC=FILE -DSYNC=FILE -P PortablePtx.cmake
#
# Rewrites nvcc's PTX so that driver 535 compiles it. A driver refuses PTX that declares a later
# version than its own, and nvcc always declares the latest, whichever instructions it has used.
# ASYNC is for compute capability 8.0 and later. SYNC is for earlier GPUs, which have no cp.async.

file(READ ${SOURCE} ptx)
string(REGEX REPLACE "\n\\.version [0-9.]+" "\n.version 8.2" ptx "${ptx}")
# A hint that came with version 8.3.
string(REGEX REPLACE "\n\t\\.pragma \"used_bytes_mask [^\n]*" "" ptx "${ptx}")

string(REGEX REPLACE "\n\\.target sm_[0-9]+" "\n.target sm_80" async "${ptx}")
file(WRITE ${ASYNC} "${async}")

string(REGEX REPLACE "\n\\.target sm_[0-9]+" "\n.target sm_50" sync "${ptx}")
string(REGEX REPLACE "cp\\.async\\.cg[^ ]* ([^,]+), ([^,]+), 16;"
       "{ .reg .v4 .b32 chunk; ld.global.v4.b32 chunk, \\2; st.shared.v4.b32 \\1, chunk; }"
       sync "${sync}")
string(REPLACE "cp.async.wait_all;" "" sync "${sync}")
file(WRITE ${SYNC} "${sync}")
