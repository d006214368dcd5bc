//! What is held on one node, as a step function of time.

use super::kinds::Lanes;
use crate::fleet::{Compute, Node};
use crate::time::Timestamp;

/// Room for the first few bookings.
const SPARE_STEPS: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// Counts by kind, or footprints by card.
    pub devices: Lanes,
    pub cpu_millis: u32,
    pub memory_mib: u32,
    pub pods: u16,
    pub volumes: u16,
    /// The cards on which a booking begins at this step, one bit each.
    pub begins: u16,
}

impl Load {
    /// One pod, before its devices.
    pub fn pod(requests: &Compute, has_disk: bool) -> Self {
        let narrow = |amount: u64| amount.try_into().unwrap_or(u32::MAX);
        let (cpu_millis, memory_mib) = (narrow(requests.cpu_millis), narrow(requests.memory_mib));
        Self { cpu_millis, memory_mib, pods: 1, volumes: has_disk.into(), ..Self::default() }
    }

    /// Whether the node has room for `pod` beside this load.
    pub fn admits(&self, pod: &Self, Node { room, max_volumes, .. }: &Node) -> bool {
        (pod.volumes == 0 || max_volumes.is_none_or(|most| u32::from(self.volumes) < most))
            && u64::from(self.cpu_millis) + u64::from(pod.cpu_millis) <= room.cpu_millis
            && u64::from(self.memory_mib) + u64::from(pod.memory_mib) <= room.memory_mib
            && u32::from(self.pods) + u32::from(pod.pods) <= room.pods
    }

    pub fn add(&mut self, other: &Self, by_card: bool) {
        self.merge_devices(other, by_card, u16::saturating_add);
        self.cpu_millis = self.cpu_millis.saturating_add(other.cpu_millis);
        self.memory_mib = self.memory_mib.saturating_add(other.memory_mib);
        self.pods = self.pods.saturating_add(other.pods);
        self.volumes = self.volumes.saturating_add(other.volumes);
    }

    /// Makes this the most that is held at either of two times.
    pub fn cover(&mut self, later: &Self, by_card: bool) {
        self.merge_devices(later, by_card, u16::max);
        self.cpu_millis = self.cpu_millis.max(later.cpu_millis);
        self.memory_mib = self.memory_mib.max(later.memory_mib);
        self.pods = self.pods.max(later.pods);
        self.volumes = self.volumes.max(later.volumes);
        self.begins |= later.begins;
    }

    fn merge_devices(&mut self, other: &Self, by_card: bool, counts: impl Fn(u16, u16) -> u16) {
        let pairs = self.devices.iter_mut().zip(other.devices);
        if by_card {
            pairs.for_each(|(mine, theirs)| *mine |= theirs);
        } else {
            pairs.for_each(|(mine, theirs)| *mine = counts(*mine, theirs));
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub at: Timestamp,
    pub load: Load,
}

/// Never empty, and its last step holds nothing.
#[derive(Clone, Debug)]
pub struct Timeline {
    steps: Vec<Step>,
    by_card: bool,
}

/// A stretch of time in which something fits.
pub struct Window {
    pub start: Timestamp,
    /// It fits until this at least.
    pub end: Timestamp,
    /// The most that is held in it.
    pub peak: Load,
}

impl Timeline {
    /// With loads that are held from the start, each until its own later time.
    pub fn holding(
        start: Timestamp,
        loads: impl ExactSizeIterator<Item = (Timestamp, Load)>,
        by_card: bool,
    ) -> Self {
        let mut steps = Vec::with_capacity(loads.len() + SPARE_STEPS);
        steps.push(Step { at: start, load: Load::default() });
        steps.extend(loads.map(|(at, load)| Step { at, load }));
        steps.sort_unstable_by_key(|step| step.at);
        // So far each step has what ends there. It should have all that ends after it.
        let mut later = Load::default();
        for step in steps.iter_mut().rev() {
            let ending = std::mem::replace(&mut step.load, later);
            later.add(&ending, by_card);
        }
        steps.dedup_by(|second, first| {
            first.load = if first.at == second.at { second.load } else { first.load };
            first.at == second.at
        });
        Self { steps, by_card }
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub fn start(&self) -> Timestamp {
        self.steps[0].at
    }

    /// When the last thing on it ends.
    pub fn tail(&self) -> Timestamp {
        self.steps[self.steps.len() - 1].at
    }

    /// Forgets what came before `now`.
    pub fn advance(&mut self, now: Timestamp) {
        if self.start() < now {
            self.steps.drain(..self.step_at(now));
            self.steps[0].at = now;
        }
    }

    pub fn hold(&mut self, from: Timestamp, until: Timestamp, load: &Load) {
        let (first, last) = (self.split(from), self.split(until));
        for step in &mut self.steps[first..last] {
            step.load.add(load, self.by_card);
        }
        self.steps[first].load.begins |= load.begins;
    }

    /// The first window from `from` on that `fits` accepts until `end_of` its start.
    pub fn first_window(
        &self,
        from: Timestamp,
        closes: Timestamp,
        end_of: impl Fn(Timestamp) -> Timestamp,
        fits: impl Fn(&Load) -> bool,
    ) -> Option<Window> {
        let mut step = self.step_at(from);
        while let Some(first) = self.steps.get(step) {
            let start = first.at.max(from);
            let end = end_of(start);
            if end > closes {
                return None;
            }
            match self.stretch(step, end, &fits) {
                (peak, None) => return Some(Window { start, end, peak }),
                // No window that includes a step which is too full by itself can fit.
                (_, Some(stop)) if stop == step || !fits(&self.opening_load(stop)) => {
                    step = stop + 1;
                }
                _ => step += 1,
            }
        }
        None
    }

    /// For each step at which `fits` holds, the longest window that starts there.
    pub fn windows(&self, fits: impl Fn(&Load) -> bool) -> impl Iterator<Item = Window> {
        let mut endless = false;
        let longest = move |step: usize| {
            if endless {
                return None;
            }
            let (peak, stop) = self.stretch(step, Timestamp::NEVER, &fits);
            endless = stop.is_none();
            let end = stop.map_or(Timestamp::NEVER, |stop| self.steps[stop].at);
            Some(Window { start: self.steps[step].at, end, peak })
        };
        (0..self.steps.len()).map_while(longest).filter(|window| window.start < window.end)
    }

    /// The most that is held from the start until `end`.
    pub fn peak_until(&self, end: Timestamp) -> Load {
        self.stretch(0, end, &|_| true).0
    }

    /// Walks from a step towards `end`: the peak so far, and the step that stopped it, if any.
    fn stretch(
        &self,
        first: usize,
        end: Timestamp,
        fits: &impl Fn(&Load) -> bool,
    ) -> (Load, Option<usize>) {
        let mut peak = self.opening_load(first);
        if !fits(&peak) {
            return (peak, Some(first));
        }
        let later = self.steps.iter().enumerate().skip(first + 1);
        for (at, step) in later.take_while(|(_, step)| step.at < end) {
            let mut wider = peak;
            wider.cover(&step.load, self.by_card);
            if wider != peak && !fits(&wider) {
                return (peak, Some(at));
            }
            peak = wider;
        }
        (peak, None)
    }

    /// What begins at a window's first step is already there when the window opens.
    fn opening_load(&self, step: usize) -> Load {
        Load { begins: 0, ..self.steps[step].load }
    }

    fn step_at(&self, at: Timestamp) -> usize {
        self.steps.partition_point(|step| step.at <= at).saturating_sub(1)
    }

    /// The index of a step that begins at `at`, made if need be.
    fn split(&mut self, at: Timestamp) -> usize {
        let step = self.step_at(at);
        if self.steps[step].at >= at {
            return step;
        }
        self.steps.insert(step + 1, Step { at, load: self.opening_load(step) });
        step + 1
    }
}
