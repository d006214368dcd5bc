//! The planner, through its three public functions.

mod cards;
mod nodes;
mod offers;
mod on_demand;
mod properties;
mod queue;
mod replays;
mod sizing;
mod world;
