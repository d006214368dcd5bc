//! What all the nodes of one schedule have in common.

use std::cell::OnceCell;
use std::time::Duration;

use super::input::{MOMENT, PlanningInput};
use super::kinds::Kinds;
use super::layouts::planned::CardPatterns;

/// The planner's input, with the tables that are derived from it once.
pub struct ScheduleContext<'a> {
    pub input: PlanningInput<'a>,
    pub kinds: Kinds,
    patterns: OnceCell<CardPatterns>,
}

impl<'a> ScheduleContext<'a> {
    pub fn new(input: &PlanningInput<'a>) -> Self {
        let kinds = Kinds::of(input.catalog, input.machine);
        Self { input: *input, kinds, patterns: OnceCell::new() }
    }

    /// The ways to fill a card. They are computed on first use, since most plans re-slice nothing.
    pub fn patterns(&self) -> &CardPatterns {
        self.patterns.get_or_init(|| CardPatterns::of(self.input.machine, &self.kinds))
    }

    /// How long a re-slice is expected to take. It is never zero.
    pub fn reslice_time(&self) -> Duration {
        self.input.allowances.reslice.max(MOMENT)
    }
}
