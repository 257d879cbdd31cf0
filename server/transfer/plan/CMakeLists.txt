target_sources(gpumemd_transfer PRIVATE
  calls.cc copy_plan.cc layout.cc mover.cc overlap.cc pieces.cc placement.cc relay.cc schedule.cc)
