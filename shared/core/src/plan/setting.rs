//! What all of a pool's sites have in common.

use std::cell::OnceCell;
use std::time::Duration;

use super::cards::Cards;
use super::draft::Patterns;
use super::kinds::{Kinds, Lanes, narrow};
use super::request::Shape;
use super::timeline::Load;
use super::{MOMENT, Pool};
use crate::fleet::{Devices, Node};

pub struct Setting<'a> {
    pub pool: Pool<'a>,
    pub kinds: Kinds,
    patterns: OnceCell<Patterns>,
}

impl<'a> Setting<'a> {
    pub fn new(pool: &Pool<'a>) -> Self {
        Self {
            pool: *pool,
            kinds: Kinds::of(pool.catalog, pool.machine),
            patterns: OnceCell::new(),
        }
    }

    pub fn patterns(&self) -> &Patterns {
        self.patterns.get_or_init(|| Patterns::of(self.pool.machine, &self.kinds))
    }

    pub fn reslice_time(&self) -> Duration {
        self.pool.allowances.reslice.max(MOMENT)
    }

    /// How many devices of a lane a node could hand out if nobody held any.
    pub fn devices_on(&self, node: &Node, lane: usize) -> u16 {
        match &node.devices {
            Devices::Slots(_) => narrow(self.pool.machine.slots),
            Devices::Counted(stock) => {
                self.kinds.tally(stock.iter().map(|stock| (&stock.kind, stock.usable)))[lane]
            }
            Devices::Listed(cards) => Cards::new(cards, &self.kinds).room(lane, Lanes::default()),
        }
    }

    pub fn pod(&self, shape: &Shape<'_>, node: &Node) -> Load {
        Load::pod(&shape.share(node, self.pool.machine, &self.kinds).requests(), shape.has_disk)
    }
}
