//! What one observation of the cluster shows of a node's slicing.

use std::collections::BTreeMap;

use crate::catalog::DeviceKind;
use crate::fleet::Strategy;
use crate::geometry::GpuModel;
use crate::layout::declared::Declaration;
use crate::layout::{CardLayout, NodeLayout};

#[derive(Clone, Debug, PartialEq)]
pub struct SlicingState {
    pub pool: String,
    pub gpus: u32,
    /// What a layout is checked against, or why the node cannot be given one.
    pub hardware: Result<(&'static GpuModel, Strategy), String>,
    pub is_ready: bool,
    /// Its labels let the planner choose its layout, and let a change reset its GPUs.
    pub is_on_demand: bool,
    pub allows_reset: bool,
    pub is_cordoned: bool,
    /// It carries the reconciler's mark, which goes on with the cordon.
    pub is_marked: bool,
    /// A pod or a claim, anyone's, holds one of its devices.
    pub is_held: bool,
    /// Its config label, and the layout that the label is known to name.
    pub config: Option<String>,
    pub named: Option<NodeLayout>,
    pub run: ManagerRun,
    /// A label keeps its device plugin, or another of NVIDIA's daemons, off the node.
    pub is_paused: bool,
    /// The devices that it advertises, healthy or not, and why they cannot be trusted.
    pub devices: BTreeMap<DeviceKind, u32>,
    pub doubt: Option<String>,
}

/// What mig-manager's state label says of its last run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ManagerRun {
    Unreported,
    InFlight,
    Succeeded,
    Failed,
}

impl SlicingState {
    /// The layout that its label names, or else one that would give its devices.
    pub fn layout(&self) -> Option<NodeLayout> {
        let guess = || NodeLayout::guess(&self.devices, self.hardware.as_ref().ok()?.0, self.gpus);
        self.named.clone().or_else(|| self.doubt.is_none().then(guess)?)
    }

    /// Whether it is settled on this layout.
    pub fn has(&self, layout: &NodeLayout) -> bool {
        matches!(self.run, ManagerRun::Succeeded | ManagerRun::Unreported)
            && self.advertises(layout)
            && self.layout().as_ref() == Some(layout)
    }

    /// A node with no device for sale is always reported as doubtful, yet a layout may intend just
    /// that.
    pub(super) fn advertises(&self, layout: &NodeLayout) -> bool {
        self.devices == layout.devices() && (self.doubt.is_none() || self.devices.is_empty())
    }

    /// What the declaration means on this node, or why the node cannot be given it.
    pub fn layout_under(&self, declaration: &Declaration) -> Result<NodeLayout, String> {
        let (model, strategy) = self.hardware.clone()?;
        if let Some(pool) = declaration.gpu_type.as_ref().filter(|pool| **pool != self.pool) {
            return Err(format!("its type is {}, and the layout is for {pool}", self.pool));
        }
        let layout = declaration.resolve(model, self.gpus, strategy)?;
        if self.needs_reset(&layout) && !declaration.allow_reset && !self.allows_reset {
            return Err(format!(
                "turning MIG on or off resets an {}, which can reboot the node; add \
                 'allow_reset: true' to allow that",
                model.name
            ));
        }
        Ok(layout)
    }

    /// True unless every card is known to be in the right mode already.
    pub fn needs_reset(&self, layout: &NodeLayout) -> bool {
        if !self.hardware.as_ref().is_ok_and(|(model, _)| model.mode_change_resets) {
            return false;
        }
        let modes =
            |layout: &NodeLayout| layout.0.iter().map(CardLayout::is_whole).collect::<Vec<_>>();
        let wanted = modes(layout);
        // A guess cannot tell which of the cards are the whole ones.
        let is_known = self.named.is_some() || wanted.iter().all(|mode| *mode == wanted[0]);
        let whole = |devices: &BTreeMap<_, u32>| devices.get(&DeviceKind::Gpu).copied();
        !(is_known
            && self.run != ManagerRun::Failed
            && self.layout().is_some_and(|its| modes(&its) == wanted)
            && (self.devices.is_empty() || whole(&self.devices) == whole(&layout.devices())))
    }

    /// Whether the planner's choice of layout may still be carried out.
    pub(super) fn admits_on_demand(&self, layout: &NodeLayout) -> bool {
        let fits =
            |&(model, strategy): &(&GpuModel, Strategy)| layout.check(model, strategy).is_ok();
        self.is_on_demand
            && layout.0.len() == self.gpus as usize
            && self.hardware.as_ref().is_ok_and(fits)
            && (self.allows_reset || !self.needs_reset(layout))
    }
}
