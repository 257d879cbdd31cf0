// How a daemon talks to the keeper: packets of text and descriptors
// (common/base/descriptor_socket.h) on a SOCK_SEQPACKET socket. Each request gets one reply: "ok",
// perhaps with more after a space, or "error REASON MESSAGE".
//
// The keeper holds records. A record is a key of any bytes and a list of descriptors, and means
// nothing to the keeper: so it need not be upgraded, and lose what it holds, when the daemon is.
//
//   "hello 1"         Comes first, with the protocol's version. BUSY if a daemon is attached.
//   "add"             Sets the packet's descriptors aside for the next record.
//   "put KEY"         Makes all that were set aside the record of KEY, in one step.
//   "commit N KEY"    As "put" if N were set aside. Otherwise it closes the record: for a daemon
//                     that does not wait for replies, and has moved on from it.
//   "remove KEY"      Closes a record, if there is one.
//   "next KEY"        "ok COUNT KEY" for the first record whose key sorts later; "ok" if none does.
//   "get INDEX KEY"   "ok" with the record's descriptors from INDEX on, as many as fit a packet.
//   "capacity"        "ok COUNT": how many descriptors it can hold.
//
// Any error, and the end of the connection, drops what was set aside. What a daemon sent before it
// ended is carried out before the next is greeted. Later daemons must go on speaking this version
// to a keeper that knows no other, and that may know neither "commit" nor "capacity".

#pragma once

#include <string_view>

namespace gpumemd::keeper {

inline constexpr std::string_view kHello = "hello 1";

// Begins the keys of records that are no bundles. One of these matters only while some process has
// a lock on the file of its last descriptor.
inline constexpr std::string_view kMappingsPrefix = "mappings";

}  // namespace gpumemd::keeper
