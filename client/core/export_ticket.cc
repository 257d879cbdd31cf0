#include "client/core/export_ticket.h"

#include <algorithm>

namespace gpumemd::core {

StatusOr<std::unique_ptr<ExportTicket>> ExportTicket::Request(Session& session,
                                                              const ExportRequest& request,
                                                              const Exporter& exporter) {
  // First, so that no ticket is made that cannot be redeemed.
  ASSIGN_OR_RETURN(auto client, session.Descriptors());
  ASSIGN_OR_RETURN(ExportResponse answer, exporter(request));
  auto ticket = std::make_unique<ExportTicket>(std::move(client), std::move(answer));
  const ExportResponse& response = ticket->response();
  const auto is_valid = [&response](const ExportedRange& range) {
    return range.size_bytes == 0 || range.block < response.blocks.size();
  };
  if (response.ranges.size() == request.handles.size() &&
      std::ranges::all_of(response.ranges, is_valid)) {
    return ticket;
  }
  return Error(Reason::kUnknown, "the reply to Export does not match its request");
}

}  // namespace gpumemd::core
