//! What `gpuslice adopt` did, or would do.

use std::collections::{BTreeMap, BTreeSet};

use gpuslice_core::disk::{Inherited, InheritedVolume};
use gpuslice_core::reservation::State;
use gpuslice_core::time::Timestamp;
use gpuslice_platform::aws::predecessor::Trigger;
use gpuslice_platform::objects::RESERVATION_LABEL;
use serde::Serialize;

use super::DiskKey;
use super::disks::Disk;
use super::estate::Estate;
use super::judge::{Case, Fate};
use super::units::Unit;
use crate::output::{Color, cell, plain, table};
use crate::row::Attributes;

#[derive(Serialize)]
pub struct Report {
    pub applied: bool,
    /// Those of gpu-dev's that are still on.
    pub triggers: Vec<Trigger>,
    pub reservations: Vec<Line>,
    pub disks: Vec<Line>,
    /// gpu-dev's pods that no live row names. They keep their devices until they are deleted.
    pub stray_pods: Vec<String>,
}

#[derive(Serialize)]
pub struct Line {
    /// A reservation's ID, or a disk's name.
    name: String,
    user: String,
    action: Action,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Adopt,
    End,
    Leave,
}

pub fn reservations(units: &[Unit<'_>], now: Timestamp) -> Vec<Line> {
    let line = |case: &Case<'_>| {
        let (action, mut detail) = match &case.fate {
            Fate::Keep { reservation, .. } => {
                let ask = &reservation.request.ask;
                let state = match &reservation.state {
                    State::Active(it) if it.expires <= now => {
                        format!("on {}; its time is up, so it ends at once", it.placement.node)
                    }
                    State::Active(it) => format!("on {} until {}", it.placement.node, it.expires),
                    State::Preparing(it) => format!("starting on {}", it.placement.node),
                    _ => format!("waiting since {}", reservation.request.arrived),
                };
                (Action::Adopt, format!("{} x {}, {state}.", ask.count, ask.sku))
            }
            Fate::End(ending) => (Action::End, ending.reason.clone()),
            Fate::Leave(why) => (Action::Leave, why.clone()),
        };
        if let Some(old) = case.pod.filter(|_| action != Action::Leave && !case.keeps_pod()) {
            detail += " Its pod, which nobody could log in to, is deleted.";
            detail.extend(old.volume.iter().map(|volume| format!(" {volume} is left as it is.")));
        }
        let user = case.row.text("user_id").unwrap_or_default().into();
        Line { name: case.id().into(), user, action, detail }
    };
    units.iter().flatten().map(line).collect()
}

pub fn disks(disks: BTreeMap<DiskKey, Disk>) -> Vec<Line> {
    let source = |disk: Inherited| match (disk.volume, disk.snapshot) {
        (Some(InheritedVolume { id, holder: Some(holder), .. }), _) => {
            format!("{id}, to be saved when {} ends", holder.id.short())
        }
        (Some(volume), _) => format!("{}, to be saved at once", volume.id),
        (None, Some(snapshot)) => format!("from {snapshot}"),
        (None, None) => "empty".into(),
    };
    let line = |((user, name), disk): (DiskKey, Disk)| {
        let action = if disk.plan.is_ok() { Action::Adopt } else { Action::Leave };
        Line { name, user, action, detail: disk.plan.map_or_else(|why| why, source) }
    };
    disks.into_iter().map(line).collect()
}

pub fn stray_pods(estate: &Estate<'_>, units: &[Unit<'_>]) -> Vec<String> {
    let named: BTreeSet<_> = units.iter().flatten().filter_map(|it| it.pod_name.as_ref()).collect();
    let strays = estate.pods.iter().filter(|(name, old)| {
        let labels = &old.pod.metadata.labels;
        labels.get("app").is_some_and(|app| app == "gpu-dev-pod" || app == "gpu-dev-warm")
            && !labels.contains_key(RESERVATION_LABEL)
            && !named.contains(name)
    });
    strays.map(|(name, _)| name.clone()).collect()
}

impl Report {
    pub fn left(&self) -> usize {
        self.reservations.iter().chain(&self.disks).filter(|it| it.action == Action::Leave).count()
    }

    pub fn describe(&self) -> String {
        let mut parts = Vec::new();
        for (title, lines) in [("RESERVATION", &self.reservations), ("DISK", &self.disks)] {
            let mut list = table(&["", title, "USER", ""]);
            for Line { name, user, action, detail } in lines {
                let action = match action {
                    Action::Adopt => cell("adopt").fg(Color::Green),
                    Action::End => cell("end").fg(Color::Yellow),
                    Action::Leave => cell("LEAVE").fg(Color::Red),
                };
                list.add_row([action, cell(name), cell(user), cell(detail)]);
            }
            parts.extend((!lines.is_empty()).then(|| list.trim_fmt()));
        }
        parts.push(match (parts.is_empty(), self.applied) {
            (true, _) => "There is nothing to adopt.".into(),
            (false, true) if self.left() == 0 => "Done.".into(),
            (false, true) => "Done, but for what is left.".into(),
            (false, false) => {
                "This was a dry run: nothing was changed. To do it, add --apply.".into()
            }
        });
        if !self.stray_pods.is_empty() {
            let pods = plain(&self.stray_pods.join(" "));
            parts.push(format!(
                "No live reservation names these pods of gpu-dev's, which keep their devices until \
                 you delete them:\n  {pods}"
            ));
        }
        if !self.triggers.is_empty() {
            let step = |it: &Trigger| format!("\n  # {}\n  {}", plain(&it.what), plain(&it.remedy));
            let steps: String = self.triggers.iter().map(step).collect();
            parts.push(format!("Turn gpu-dev's triggers off first:{steps}"));
        }
        parts.join("\n\n")
    }
}
