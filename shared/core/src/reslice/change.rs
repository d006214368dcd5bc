//! One change of layout, from its fence to its release.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{News, Origin, Outcome, Patch, Run, Situation, Step};
use crate::layout::NodeLayout;
use crate::plan::Fence;
use crate::time::{Timestamp, spoken};

/// At a layout, and again at the way back.
const MAX_ATTEMPTS: u32 = 3;
/// A pod that the scheduler chose the node for just before the cordon is bound within this.
const BINDING_TIME: Duration = Duration::from_secs(2);
const NOT_READY: &str = "the node, whose kubelet mig-manager may have stopped, was not Ready again";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Change {
    layout: NodeLayout,
    pub origin: Origin,
    phase: Phase,
    /// The last good layout, noted when the node is first relabelled.
    before: Option<Before>,
    /// Why `layout` was given up. From then on, the attempts are at `before`.
    failure: Option<String>,
    attempts: u32,
    /// The number in the name of the last entry that was tried; 0 while the node is untouched.
    serial: u32,
    /// Waiting for a node's users to leave has none.
    deadline: Option<Timestamp>,
    /// Since when the node has been seen under our cordon.
    cordoned_since: Option<Timestamp>,
    /// Since when the node has looked mended.
    sound_since: Option<Timestamp>,
    /// mig-manager has reported on a label of ours.
    was_answered: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Before {
    config: Option<String>,
    layout: NodeLayout,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    /// Until the node is cordoned and idle, and its kubelet has the entry.
    Draining {
        not_before: Timestamp,
    },
    /// The node is to have this label, and mig-manager to answer.
    Applying {
        config: String,
        since: Timestamp,
    },
    Stuck,
    /// Until our cordon is seen to be gone.
    Releasing(Ending),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Ending {
    Changed,
    /// The node was never touched, and nothing went wrong.
    Abandoned,
    Failed(String),
}

impl Change {
    pub fn new(layout: NodeLayout, origin: Origin, now: Timestamp) -> Self {
        Self {
            layout,
            origin,
            phase: Phase::Draining { not_before: now },
            before: None,
            failure: None,
            attempts: 0,
            serial: 0,
            deadline: None,
            cordoned_since: None,
            sound_since: None,
            was_answered: false,
        }
    }

    pub fn is_stuck(&self) -> bool {
        self.phase == Phase::Stuck
    }

    pub fn fence(&self, usual: Duration, now: Timestamp) -> Fence {
        let due = match self.phase {
            _ if self.failure.is_some() => return Fence::Closed,
            Phase::Draining { .. }
                if self.origin != Origin::OnDemand && self.deadline.is_none() =>
            {
                now + usual
            }
            Phase::Draining { not_before: since } | Phase::Applying { since, .. } => since + usual,
            Phase::Releasing(Ending::Changed) => now,
            Phase::Releasing(_) | Phase::Stuck => return Fence::Closed,
        };
        // The later it is, the longer it is expected to take, so that waiters go elsewhere in time.
        Fence::Reslicing { layout: self.layout.clone(), ready_at: due.max(now + now.since(due)) }
    }

    pub fn status(&self) -> String {
        let layout = &self.layout;
        match (&self.phase, &self.failure) {
            (Phase::Releasing(_), _) => "returning to service".into(),
            (Phase::Stuck, failure) => format!(
                "stuck: {}. It returns to service once mig-manager reports success: restart that \
                 node's mig-manager, or reboot the instance if the node is not Ready",
                failure.as_deref().unwrap_or_default()
            ),
            (_, Some(failure)) => format!("going back to its last good layout: {failure}"),
            (Phase::Draining { .. }, _) if self.deadline.is_none() => {
                format!("draining, to become {layout}")
            }
            _ => format!("becoming {layout} (attempt {} of {MAX_ATTEMPTS})", self.attempts.max(1)),
        }
    }

    /// `wanted` is the declared layout. Returns how the change ended, once the node is released.
    pub fn advance(
        &mut self,
        wanted: Option<(NodeLayout, Origin)>,
        situation: &Situation<'_>,
        step: &mut Step,
    ) -> Option<Ending> {
        let Situation { sight, now, .. } = *situation;
        let is_under_cordon = sight.is_marked && sight.is_cordoned;
        self.cordoned_since = self.cordoned_since.or(Some(now)).filter(|_| is_under_cordon);
        self.reconsider(wanted, situation);

        if let Phase::Applying { config, .. } = &self.phase {
            self.follow(config.clone(), situation, step);
        }
        if let Phase::Draining { not_before } = self.phase {
            self.drain(not_before, situation, step);
        }
        if self.is_stuck()
            && self.stays_sound(sight.run == Run::Succeeded && sight.doubt.is_none(), situation)
        {
            self.restore(step);
        }

        if let Phase::Releasing(ending) = &self.phase {
            step.patch = sight.is_marked.then_some(Patch::Release);
            step.look_again = sight.is_marked.then_some(now);
            return (!sight.is_marked).then(|| ending.clone());
        }
        if !is_under_cordon && !situation.is_awaiting_pod {
            step.patch = Some(Patch::Cordon);
        }
        let is_waiting_for_people = self.deadline.is_none() && self.sound_since.is_none();
        let pace = if is_waiting_for_people {
            situation.waits.slow_pace()
        } else {
            situation.waits.pace()
        };
        step.look_again = Some(now + pace);
        None
    }

    /// Until the node is touched, the change follows what is wanted of it now.
    fn reconsider(&mut self, wanted: Option<(NodeLayout, Origin)>, situation: &Situation<'_>) {
        let sight = situation.sight;
        let is_untouched = self.serial == 0 && matches!(self.phase, Phase::Draining { .. });
        let is_still_wanted = match wanted {
            Some((layout, origin)) if is_untouched => {
                (self.layout, self.origin) = (layout, origin);
                !sight.has(&self.layout)
            }
            Some((layout, origin)) if self.is_stuck() && origin != self.origin => {
                let fresh = Self::new(layout, origin, situation.now);
                *self = Self {
                    before: self.before.take(),
                    serial: self.serial,
                    was_answered: true,
                    ..fresh
                };
                true
            }
            None if is_untouched => {
                self.origin == Origin::OnDemand
                    && situation.declared.is_none()
                    && sight.admits_on_demand(&self.layout)
                    && is_idle(situation)
            }
            _ => true,
        };
        if !is_still_wanted {
            self.phase = Phase::Releasing(Ending::Abandoned);
        }
    }

    fn drain(&mut self, not_before: Timestamp, situation: &Situation<'_>, step: &mut Step) {
        let Situation { sight, entries, waits, now, .. } = *situation;
        if self.serial == 0 && !is_idle(situation) {
            self.deadline = None;
        } else if self.deadline.is_none() {
            self.deadline = Some(now + waits.deadline);
            self.phase = Phase::Draining { not_before: not_before.max(now) };
        }

        let (config, serial) = self.next_entry(situation);
        let written = entries.get(&config);
        // A run of somebody else's would answer for our label. One of our own that hangs must not
        // keep the node from its way back.
        let is_manager_free = sight.run != Run::InFlight || self.serial > 0;
        if self.is_overdue(now) {
            let obstacle = match written {
                None => "the layout could not be written to mig-manager's ConfigMap",
                Some(_) if !sight.is_ready => NOT_READY,
                Some(_) if !is_manager_free => "mig-manager did not finish an earlier run",
                Some(_) => "the node did not stay Ready, cordoned and idle",
            };
            self.give_up(obstacle.into(), situation, step);
        } else if written.is_none() {
            // Those of the retries too, or each would reach the kubelet as late as the first did.
            let names =
                (serial..serial + MAX_ATTEMPTS).map(|serial| self.goal().config_name(serial));
            let new = names.filter(|name| !entries.contains_key(name));
            step.publish = new.map(|name| (name, self.goal().clone())).collect();
        } else if written.is_some_and(|at| now >= not_before.max(*at + waits.config_lag))
            && is_manager_free
            && self.may_relabel(situation)
        {
            if self.serial == 0 {
                let layout = sight.layout().filter(|layout| sight.has(layout));
                self.before = layout.map(|layout| Before { config: sight.config.clone(), layout });
            }
            (self.attempts, self.serial) = (self.attempts + 1, serial);
            self.phase = Phase::Applying { config: config.clone(), since: now };
            step.patch = Some(Patch::Relabel { config, layout: self.goal().clone() });
        }
    }

    /// The way back is first by the old label, whose entry every kubelet has.
    fn next_entry(&self, Situation { sight, entries, .. }: &Situation<'_>) -> (String, u32) {
        let is_new = |name: &String| sight.config.as_ref() != Some(name);
        let way_back =
            self.before.as_ref().filter(|_| self.failure.is_some() && self.attempts == 0);
        match way_back.and_then(|before| before.config.clone()) {
            Some(old) if entries.contains_key(&old) && is_new(&old) => (old, self.serial),
            _ => (self.serial + 1..)
                .map(|serial| (self.goal().config_name(serial), serial))
                .find(|(name, _)| is_new(name))
                .expect("the node has only one label"),
        }
    }

    fn follow(&mut self, config: String, situation: &Situation<'_>, step: &mut Step) {
        let Situation { sight, waits, now, .. } = *situation;
        let is_labelled = sight.config.as_ref() == Some(&config);
        self.was_answered |= is_labelled && sight.run != Run::Unreported;
        // Where no mig-manager ever stirred, nothing was changed, and the old label is enough.
        let is_moot = self.failure.is_some() && !self.was_answered;
        let is_done = is_labelled
            && (sight.run == Run::Succeeded || is_moot)
            && sight.advertises(self.goal());

        if is_done && self.failure.is_none() {
            step.news = Some(self.news(Outcome::Changed));
            self.phase = Phase::Releasing(Ending::Changed);
        } else if self.stays_sound(is_done, situation) {
            self.restore(step);
        } else if is_labelled && sight.run == Run::Failed {
            if self.attempts < MAX_ATTEMPTS && !self.is_overdue(now) {
                // The usual cause is a kubelet that is later still with the ConfigMap.
                self.phase = Phase::Draining { not_before: now + waits.config_lag * self.attempts };
            } else {
                let reason =
                    format!("mig-manager failed in {} attempts; see its log", self.attempts);
                self.give_up(reason, situation, step);
            }
        } else if self.is_overdue(now) && !is_done {
            let shortfall = match sight.run {
                _ if !is_labelled => "the node did not keep its label",
                _ if !sight.is_ready => NOT_READY,
                Run::InFlight if sight.is_paused => {
                    "mig-manager paused the device plugin, and did not finish"
                }
                Run::Succeeded => "the node did not advertise the layout's devices",
                Run::InFlight => "mig-manager did not finish",
                Run::Unreported | Run::Failed => "mig-manager did not answer",
            };
            self.give_up(format!("{shortfall} within {}", spoken(waits.deadline)), situation, step);
        } else if !is_labelled && self.may_relabel(situation) {
            step.patch = Some(Patch::Relabel { config, layout: self.goal().clone() });
        }
    }

    fn may_relabel(&self, situation: &Situation<'_>) -> bool {
        is_idle(situation)
            && self
                .cordoned_since
                .is_some_and(|since| situation.looked_from >= since + BINDING_TIME)
    }

    /// After a failure, a `success` can be that of a run that was given up, with another run about
    /// to start. So it has to last.
    fn stays_sound(
        &mut self,
        is_sound: bool,
        &Situation { waits, now, .. }: &Situation<'_>,
    ) -> bool {
        self.sound_since = self.sound_since.or(Some(now)).filter(|_| is_sound);
        self.sound_since.is_some_and(|since| now >= since + waits.config_lag.max(BINDING_TIME))
    }

    fn give_up(
        &mut self,
        reason: String,
        &Situation { waits, now, .. }: &Situation<'_>,
        step: &mut Step,
    ) {
        let was_going_back = self.failure.is_some();
        let failure = match self.failure.take() {
            Some(first) => format!("{first}; then, on the way back, {reason}"),
            None => reason,
        };
        self.failure = Some(failure.clone());
        (self.attempts, self.deadline, self.sound_since) = (0, None, None);
        self.phase = match &self.before {
            _ if self.serial == 0 => Phase::Releasing(Ending::Failed(failure)),
            Some(_) if !was_going_back => {
                self.deadline = Some(now + waits.deadline);
                Phase::Draining { not_before: now }
            }
            _ => Phase::Stuck,
        };
        step.news = Some(self.news(if self.is_stuck() { Outcome::Stuck } else { Outcome::Failed }));
    }

    fn restore(&mut self, step: &mut Step) {
        step.news = Some(self.news(Outcome::Restored));
        self.phase = Phase::Releasing(Ending::Failed(self.failure.clone().unwrap_or_default()));
    }

    fn goal(&self) -> &NodeLayout {
        let way_back = self.before.as_ref().filter(|_| self.failure.is_some());
        way_back.map_or(&self.layout, |before| &before.layout)
    }

    fn is_overdue(&self, now: Timestamp) -> bool {
        self.deadline.is_some_and(|deadline| now >= deadline)
    }

    fn news(&self, outcome: Outcome) -> News {
        News {
            outcome,
            origin: self.origin,
            layout: self.layout.clone(),
            reason: self.failure.clone(),
        }
    }
}

fn is_idle(Situation { sight, is_claimed, .. }: &Situation<'_>) -> bool {
    sight.is_ready && !sight.is_held && !is_claimed
}
