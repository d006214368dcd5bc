//! Replays a workload through the planner, under each way of slicing a fleet.
