//! The state of a change to one node's MIG layout.

use serde::{Deserialize, Serialize};

use crate::layout::NodeLayout;
use crate::plan::{Allowances, Fence, Standing};
use crate::time::Timestamp;

/// What the ledger keeps of a node's slicing. A node at the default needs no record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Slicing {
    change: Option<(NodeLayout, Timestamp)>,
}

impl Slicing {
    /// Fences the node for a layout that the planner chose.
    pub fn begin_on_demand(&mut self, layout: NodeLayout, now: Timestamp) {
        self.change = Some((layout, now));
    }

    pub fn standing(&self, allowances: Allowances, now: Timestamp) -> Standing {
        let fence = |(layout, since): &(NodeLayout, Timestamp)| Fence::Reslicing {
            layout: layout.clone(),
            ready_at: now.max(*since + allowances.reslice),
        };
        Standing { fence: self.change.as_ref().map(fence), ..Standing::default() }
    }
}
