//! Persistent disks. docs/disks.md says what is promised.
//!
//! A pool's pass lends a disk in the transaction that claims the devices, and frees the devices
//! without a thought for it. The disk's own pass takes it back and saves it.

mod advance;
mod lend;
mod requests;
mod sweep;

use std::time::Duration;

pub use advance::advance;
use gpuslice_core::disk::{Disk, Holder, State, Tenure};
use gpuslice_core::reservation::Reservation;
use gpuslice_platform::disks::records::{self, Stored};
use gpuslice_platform::disks::{VolumeSight, Volumes};
use gpuslice_platform::ports::Result;
use gpuslice_platform::store::{directory, inbox};
pub(crate) use lend::{review_holds, schedule, wake_returned};
pub use requests::{adopt, is_adopted, record, rename, restore, vet};
pub use sweep::sweep;

use crate::Service;

/// The scheduler loses a second if it meets a claim that the controllers are still writing to.
/// The pod could not start before its volume exists anyway.
const BINDING_PAUSES_MS: [u64; 5] = [10, 10, 20, 40, 60];

/// What a user has under a name.
enum Found {
    Nothing,
    /// A disk of the Python backend that was not adopted. Using its name would hide its data.
    Foreign,
    /// With the disk as it will be once its own pass has heard that its holder is ending.
    Ours(Box<Stored>, Box<Disk>),
}

/// Makes the PersistentVolumeClaims of a box, if they are missing.
pub(crate) async fn make_claims(
    service: &Service,
    reservation: &Reservation,
    node: &str,
) -> Result<()> {
    let (volumes, user) = (service.volumes(), &reservation.request.user);
    let home = async {
        let Some(mount) = &reservation.disk else { return Ok(()) };
        volumes.restore(user, mount, node).await?;
        for millis in BINDING_PAUSES_MS {
            service.outside.clock.pause(Duration::from_millis(millis)).await;
            if volumes.volume(&mount.claim()).await? != VolumeSight::Unbound {
                break;
            }
        }
        Ok(())
    };
    futures::try_join!(home, volumes.share(user)).map(drop)
}

impl Service {
    pub(crate) fn volumes(&self) -> Volumes<'_> {
        Volumes { cluster: &*self.outside.cluster, settings: &self.settings }
    }

    async fn find_disk(&self, user: &str, name: &str) -> Result<Found> {
        let tables = &*self.outside.tables;
        let Some(stored) = records::read(tables, user, name).await? else {
            let is_foreign = records::is_foreign(tables, user, name).await?;
            return Ok(if is_foreign { Found::Foreign } else { Found::Nothing });
        };
        let mut disk = stored.disk.clone();
        if let State::Held { holder, .. } = &disk.state
            && (self.is_being_cancelled(holder).await?
                || self.tenure(holder).await? != Tenure::Live)
        {
            disk.take_back(self.now());
        }
        disk.purge(self.now());
        Ok(Found::Ours(Box::new(stored), Box::new(disk)))
    }

    /// Clients report a cancel as done once it is sent, and their users reserve again at once.
    /// Ask this before the ledger, since that is the way a cancel moves.
    async fn is_being_cancelled(&self, holder: &Holder) -> Result<bool> {
        let edits = inbox::read(&*self.outside.tables, &holder.pool).await?.edits;
        Ok(edits
            .iter()
            .any(|(_, edit)| edit.id == holder.id && edit.change.ending(self.now()).is_some()))
    }

    async fn tenure(&self, holder: &Holder) -> Result<Tenure> {
        if let Some(entry) = self.store.reservation(&holder.pool, &holder.id).await? {
            return Ok(holder.tenure(&entry));
        }
        // It may be entering the ledger this instant. It has had its name since it was recorded.
        let named = directory::name_holder(&*self.outside.tables, &holder.id).await?;
        let is_named = named.is_some_and(|listing| listing.id == holder.id);
        Ok(if is_named { Tenure::Live } else { Tenure::Over })
    }
}

fn not_adopted(name: &str) -> (String, String) {
    (
        format!("'{name}' was made by the previous backend, and has not been taken over"),
        "Ask the operator to run gpuslice adopt.".into(),
    )
}
