//! Changes one node's MIG layout through NVIDIA's mig-manager, which destroys slices whether or not
//! they are in use.
//!
//! A change fences the node in the ledger, cordons it, waits until a later look finds it idle, and
//! only then relabels it. The fence is lifted last, after the cordon. Every step follows from the
//! stored state and one look at the node, so any of them can be repeated.

mod change;
mod sight;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
pub use sight::{Run, Sight};

use self::change::{Change, Ending};
use crate::layout::NodeLayout;
use crate::layout::declared::Declaration;
use crate::plan::{Allowances, Standing};
use crate::time::{SECOND, Timestamp};

/// A node that keeps failing is left alone for up to two to this power times the deadline.
const MAX_DOUBLINGS: u32 = 6;

/// What the ledger keeps of a node's slicing. A node at the default needs no record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Slicing {
    change: Option<Change>,
    resliced_at: Option<Timestamp>,
    is_declared: bool,
    /// Since when its devices have not been those of its declared layout.
    drifting_since: Option<Timestamp>,
    /// The planner may not choose its layout before this.
    resting_until: Option<Timestamp>,
    setback: Option<Setback>,
    /// When its device plugin was last paused in order to restart it, until its devices are back.
    #[serde(skip_serializing_if = "Option::is_none")]
    restarted_at: Option<Timestamp>,
}

/// The last change failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Setback {
    origin: Origin,
    reason: String,
    in_a_row: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    OnDemand,
    /// By the declaration that was applied at this time.
    Declared(Timestamp),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Waits {
    /// How long a change usually takes.
    pub reslice: Duration,
    /// For all attempts at a layout, and again for the way back.
    pub deadline: Duration,
    /// How long a kubelet may take to mount a changed ConfigMap.
    pub config_lag: Duration,
}

/// All that one step is decided from.
#[derive(Clone, Copy, Debug)]
pub struct Situation<'a> {
    pub sight: &'a Sight,
    pub declared: Option<&'a Declaration>,
    /// The ledger has a claim on the node.
    pub is_claimed: bool,
    /// The pod of such a claim may not be scheduled yet, and a cordon would turn it away.
    pub is_awaiting_pod: bool,
    /// The entries of mig-manager's ConfigMap, and when each was written.
    pub entries: &'a BTreeMap<String, Timestamp>,
    pub waits: Waits,
    /// The look at the cluster began no earlier than this, and had ended by `now`.
    pub looked_from: Timestamp,
    pub now: Timestamp,
}

/// What to do once the new state is committed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// To be made only if the node is still as it was seen.
    pub patch: Option<Patch>,
    /// Entries to add to the ConfigMap.
    pub publish: Vec<(String, NodeLayout)>,
    pub news: Option<News>,
    pub look_again: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Patch {
    Cordon,
    /// Sets the config label and removes the state label, so that any state seen later is fresh.
    Relabel {
        config: String,
        layout: NodeLayout,
    },
    /// Lifts the cordon, unless it was somebody else's.
    Release,
    /// Takes the device plugin off the node. With the `Resume` that follows, this restarts it.
    Pause,
    /// Brings back every paused daemon.
    Resume,
}

#[derive(Clone, Debug, PartialEq)]
pub struct News {
    pub outcome: Outcome,
    pub origin: Origin,
    /// The layout that was wanted.
    pub layout: NodeLayout,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Changed,
    /// The layout is given up. If the node was touched, it is on its way back.
    Failed,
    /// The node is back in service.
    Restored,
    /// It has no layout that can be trusted, and stays fenced until it has.
    Stuck,
}

impl Slicing {
    /// Fences the node for a layout that the planner chose.
    pub fn begin_on_demand(&mut self, layout: NodeLayout, now: Timestamp) {
        self.change.get_or_insert_with(|| Change::new(layout, Origin::OnDemand, now));
    }

    pub fn standing(&self, allowances: Allowances, now: Timestamp) -> Standing {
        Standing {
            fence: self.change.as_ref().map(|change| change.fence(allowances.reslice, now)),
            resliced_at: self.resliced_at,
            layout_fixed_until: self.is_declared.then_some(Timestamp::NEVER).or(self.resting_until),
        }
    }

    pub fn is_changing(&self) -> bool {
        self.change.is_some()
    }

    pub fn is_stuck(&self) -> bool {
        self.change.as_ref().is_some_and(Change::is_stuck)
    }

    /// For an operator: the change under way, or why the last one failed.
    pub fn status(&self) -> Option<String> {
        let failure = |setback: &Setback| format!("its last change failed: {}", setback.reason);
        self.change.as_ref().map(Change::status).or(self.setback.as_ref().map(failure))
    }

    pub fn advance(&mut self, situation: &Situation<'_>) -> Step {
        self.is_declared = situation.declared.is_some();
        let wanted = self.wanted(situation);
        let mut step = Step::default();
        if self.change.is_none() {
            self.watch(wanted.clone(), situation, &mut step);
        }
        match self.change.as_mut().map(|change| change.advance(wanted, situation, &mut step)) {
            Some(Some(ending)) => self.end(ending, situation),
            Some(None) => {}
            // An invocation that stalled can cordon a node whose change has ended.
            None if situation.sight.is_marked => step.patch = Some(Patch::Release),
            None => {}
        }
        if step.patch.is_none() {
            self.resume(situation, &mut step);
        }
        step
    }

    /// mig-manager pauses NVIDIA's daemons for a run. After a run that timed out or failed, it may
    /// leave them so for good.
    fn resume(
        &self,
        &Situation { sight, waits, declared, now, .. }: &Situation<'_>,
        step: &mut Step,
    ) {
        let is_ours = self.is_changing() || declared.is_some() || sight.is_on_demand;
        if is_ours && sight.is_paused && matches!(sight.run, Run::Succeeded | Run::Failed) {
            // After a pause of our own, the plugin's pod needs a moment to go.
            let due = self.restarted_at.map_or(now, |paused| paused + waits.slow_pace());
            step.patch = (now >= due).then_some(Patch::Resume);
            step.look_again = step.look_again.into_iter().chain([due.max(now)]).min();
        }
    }

    /// The declared layout, unless the node cannot have it or has failed to take it.
    fn wanted(&mut self, situation: &Situation<'_>) -> Option<(NodeLayout, Origin)> {
        let declaration = situation.declared?;
        let origin = Origin::Declared(declaration.applied);
        let layout = situation.sight.layout_under(declaration).ok()?;
        self.setback.take_if(|_| situation.sight.has(&layout));
        let has_failed = self.setback.as_ref().is_some_and(|setback| setback.origin == origin);
        (!has_failed).then_some((layout, origin))
    }

    /// Begins a change if the node lacks its declared layout. Devices come and go whenever the
    /// device plugin restarts, so their absence alone must last before it counts as drift.
    ///
    /// mig-manager judges by the cards, and does nothing where they have the layout already. So
    /// missing devices get a restart of the plugin first, which also disturbs no running box.
    fn watch(
        &mut self,
        wanted: Option<(NodeLayout, Origin)>,
        situation: &Situation<'_>,
        step: &mut Step,
    ) {
        let Situation { sight, waits, now, .. } = *situation;
        let drifting_since = self.drifting_since.take().unwrap_or(now);
        let Some((layout, origin)) = wanted.filter(|(layout, _)| !sight.has(layout)) else {
            self.restarted_at = None;
            return;
        };
        if !sight.is_ready {
            return;
        }
        let is_plain = sight.run == Run::Failed || sight.layout().is_some_and(|its| its != layout);
        let has_lasted = sight.run != Run::InFlight && now >= drifting_since + waits.reslice;
        if !is_plain && has_lasted && sight.run == Run::Succeeded && self.restarted_at.is_none() {
            (self.restarted_at, step.patch) = (Some(now), Some(Patch::Pause));
            step.look_again = Some(now + waits.slow_pace());
        } else if is_plain || has_lasted {
            self.restarted_at = None;
            self.change = Some(Change::new(layout, origin, now));
        } else if sight.run != Run::InFlight {
            self.drifting_since = Some(drifting_since);
            step.look_again = Some(drifting_since + waits.reslice);
        }
    }

    fn end(&mut self, ending: Ending, &Situation { waits, now, .. }: &Situation<'_>) {
        let Some(change) = self.change.take() else { return };
        match ending {
            Ending::Changed => {
                (self.resliced_at, self.resting_until, self.setback) = (Some(now), None, None)
            }
            Ending::Abandoned => self.resting_until = Some(now + waits.reslice),
            Ending::Failed(reason) => {
                let earlier = self.setback.as_ref().map_or(0, |setback| setback.in_a_row);
                self.resting_until =
                    Some(now + waits.deadline.saturating_mul(1 << earlier.min(MAX_DOUBLINGS)));
                self.setback =
                    Some(Setback { origin: change.origin, reason, in_a_row: earlier + 1 });
            }
        }
    }
}

impl Waits {
    /// Between looks at mig-manager's work.
    fn pace(&self) -> Duration {
        (self.reslice / 30).max(SECOND)
    }

    /// Between looks at a node that waits for its users or its operator.
    fn slow_pace(&self) -> Duration {
        (self.reslice / 4).max(SECOND)
    }
}
