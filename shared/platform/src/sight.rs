//! Reads a box's pod and node as the life cycle needs them.

use gpuslice_core::lifecycle::sightings::{MachineSight, PodSight};
use gpuslice_core::reservation::Reservation;
use gpuslice_core::time::Timestamp;

use crate::objects::{
    ATTEMPT_LABEL, Condition, ContainerStatus, Metadata, Node, Pod, RESERVATION_LABEL,
};
use crate::wire::excerpt;

const MAX_MESSAGE_CHARS: usize = 400;

impl Metadata {
    /// Whether the object was made for this reservation's current attempt.
    pub fn belongs_to(&self, reservation: &Reservation) -> bool {
        self.labels.get(RESERVATION_LABEL).is_some_and(|id| id == reservation.id().as_str())
            && self
                .labels
                .get(ATTEMPT_LABEL)
                .is_some_and(|attempt| attempt.parse() == Ok(reservation.attempt))
    }
}

pub fn machine(node: Option<&Node>) -> MachineSight {
    let Some(node) = node else { return MachineSight::Gone };
    let ready = node.status.conditions.iter().find(|condition| condition.r#type == "Ready");
    let since =
        ready.and_then(|ready| ready.last_transition_time).or(node.metadata.creation_timestamp);
    if node.is_ready() {
        MachineSight::Fine
    } else {
        MachineSight::SilentSince(since.unwrap_or_default().into())
    }
}

impl Pod {
    pub fn is_claimed_by(&self, reservation: &Reservation) -> bool {
        reservation.state.placement().is_some() && self.metadata.belongs_to(reservation)
    }

    /// Whether it is Ready, and is not being deleted.
    pub fn is_ready(&self) -> bool {
        matches!(self.sight(), PodSight::Ready { .. })
    }

    pub fn sight(&self) -> PodSight {
        let status = &self.status;
        let disruption = self.condition("DisruptionTarget", "True");
        if self.metadata.deletion_timestamp.is_some() {
            return PodSight::Displaced(match disruption {
                Some(disruption) => format!(
                    "Its pod was evicted ({}).",
                    detail(&disruption.reason, &disruption.message)
                ),
                None => "Its pod was deleted from outside gpuslice.".into(),
            });
        }
        if matches!(status.phase.as_str(), "Failed" | "Succeeded") {
            return match (status.reason.as_str(), self.containers().find_map(last_exit)) {
                ("Evicted", _) => PodSight::Displaced(format!(
                    "Its pod was evicted ({}).",
                    detail("Evicted", &status.message)
                )),
                ("", exit) => {
                    PodSight::Dead { why: exit.unwrap_or("Its pod stopped.".into()), logs: None }
                }
                (reason, _) => PodSight::Displaced(format!(
                    "The node stopped its pod ({}).",
                    detail(reason, &status.message)
                )),
            };
        }
        if let Some(trouble) = self.containers().find_map(trouble) {
            return trouble;
        }
        if self.condition("Ready", "True").is_some() {
            return PodSight::Ready { ip: Some(status.pod_ip.clone()).filter(|ip| !ip.is_empty()) };
        }
        match self
            .condition("PodScheduled", "False")
            .filter(|refusal| refusal.reason != "SchedulingGated")
        {
            Some(refusal) => PodSight::Unschedulable(detail(&refusal.reason, &refusal.message)),
            None if status.phase == "Running" => {
                PodSight::Starting("Waiting for its SSH server.".into())
            }
            None => PodSight::Starting("Pulling the image and starting the box.".into()),
        }
    }

    pub fn oom_at(&self) -> Option<Timestamp> {
        let exits = self
            .containers()
            .flat_map(|container| [&container.state.terminated, &container.last_state.terminated]);
        exits
            .flatten()
            .filter(|exit| exit.reason == "OOMKilled")
            .map(|exit| exit.finished_at.unwrap_or_default().into())
            .max()
    }

    /// The container whose log explains a failure to start.
    pub fn failed_container(&self) -> Option<&str> {
        self.containers()
            .find(|container| last_exit(container).is_some())
            .map(|container| container.name.as_str())
    }

    fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.status.init_container_statuses.iter().chain(&self.status.container_statuses)
    }

    fn condition(&self, kind: &str, status: &str) -> Option<&Condition> {
        self.status
            .conditions
            .iter()
            .find(|condition| condition.r#type == kind && condition.status == status)
    }
}

fn trouble(container: &ContainerStatus) -> Option<PodSight> {
    let waiting = container.state.waiting.as_ref()?;
    let said = detail(&waiting.reason, &waiting.message);
    let pull_failure = format!(
        "The image could not be pulled ({said}). Check its name, and that the cluster may read it."
    );
    let why = match waiting.reason.as_str() {
        "InvalidImageName" | "ErrImageNeverPull" => {
            return Some(PodSight::Dead { why: pull_failure, logs: None });
        }
        "ErrImagePull" | "ImagePullBackOff" | "ImageInspectError" | "RegistryUnavailable" => {
            pull_failure
        }
        "CrashLoopBackOff" => last_exit(container).unwrap_or(said),
        "CreateContainerError" | "CreateContainerConfigError" | "RunContainerError" => {
            format!("Its container could not be started ({said}).")
        }
        _ => return None,
    };
    Some(PodSight::Failing { why, logs: None })
}

/// How the container last stopped, unless that was a clean exit.
fn last_exit(container: &ContainerStatus) -> Option<String> {
    let exit = container.state.terminated.as_ref().or(container.last_state.terminated.as_ref())?;
    match (exit.reason.as_str(), exit.exit_code) {
        ("OOMKilled", _) => Some(
            "Its container ran out of memory (OOMKilled); more devices come with more memory."
                .into(),
        ),
        (_, 0) => None,
        (_, code) => Some(format!("Its container stopped with exit code {code}.")),
    }
}

fn detail(reason: &str, message: &str) -> String {
    if message.is_empty() {
        reason.into()
    } else {
        format!("{reason}: {}", excerpt(message.trim(), MAX_MESSAGE_CHARS))
    }
}
