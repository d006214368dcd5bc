//! What gpuslice decides, apart from how it learns of the world or acts on it.
//!
//! Nothing here does I/O or reads a clock: equal inputs give equal answers.

pub mod catalog;
pub mod command;
pub mod dev_box;
pub mod disk;
pub mod fleet;
pub mod gateway;
pub mod geometry;
pub mod id;
pub mod layout;
pub mod ledger;
pub mod lifecycle;
pub mod plan;
pub mod policy;
pub mod rejection;
pub mod reservation;
pub mod reslice;
pub mod scaling;
pub mod simulate;
pub mod spelling;
pub mod time;
pub mod waiting;
pub mod yaml;
