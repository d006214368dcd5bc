//! Persistent disks.

use gpuslice_core::reservation::{DiskWish, Request};
use gpuslice_platform::ports::Result;
use gpuslice_platform::reject;
use gpuslice_platform::wire::message::{DiskAction, Message};

use crate::intake::Failure;
use crate::wake::Subject;
use crate::{Invocation, Service};

pub async fn vet(_service: &Service, request: &mut Request) -> Result<(), Failure> {
    if let DiskWish::Named(name) = &request.options.disk {
        reject!("--disk {name} is not supported yet. Reserve with --no-persist.");
    }
    Ok(())
}

pub async fn record(
    _service: &Service,
    _user: &str,
    action: DiskAction,
    _message: &Message,
) -> Result<Vec<Subject>, Failure> {
    reject!("Disks are not supported yet: {action:?}.")
}

pub async fn advance(
    _invocation: &Invocation<'_>,
    _user: &str,
    _name: &str,
    _hops: u32,
) -> Result<()> {
    Ok(())
}
