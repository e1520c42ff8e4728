//! What the soak knows of each volume and snapshot, and the driver's scripts that check every call against it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use outrigger_proto::csi::{self, volume_capability::AccessType};
use parking_lot::Mutex;
use tonic::Code;

use crate::driver::{Act, Call, Driver};

/// Upstream's provisioner gets this default filesystem, so that the driver can tell its requests from ours.
pub const UPSTREAMS_FS_TYPE: &str = "ext3";
const CLAIM_NAME: &str = "csi.storage.k8s.io/pvc/name";

/// Volumes are known by their IDs.
#[derive(Default)]
pub struct Books {
    /// The volumes that are bound, or were retained.
    pub wanted: BTreeSet<String>,
    /// Those with an attachment that nobody has deleted, published yet or not.
    pub attached: BTreeSet<String>,
    /// Those for which one of our replicas made a call with no final error, and which nobody has deleted since.
    pub accountable: BTreeSet<String>,
    /// The driver names each volume's folder after its claim, so two handles can share one.
    folders: HashMap<String, String>,
    /// How `CreateVolume` ends for the claims of these names.
    pub fates: HashMap<String, Fate>,
    /// The volumes that were asked for under [`Fate::FailsFinally`].
    pub failed: BTreeSet<String>,
    pub snapshots: SnapshotBooks,
    pub deleted_while_wanted: Vec<String>,
    /// Each with the number of its call among those of `DeleteVolume`, from 0.
    pub deleted_while_attached: Vec<(String, usize)>,
    pub spoilt_replies: usize,
    /// No more replies are spoilt at random.
    pub is_calm: bool,
}

/// Snapshots are known by their IDs.
#[derive(Default)]
pub struct SnapshotBooks {
    /// Those whose VolumeSnapshot nobody has deleted, and those that were retained.
    pub wanted: BTreeSet<String>,
    /// By the name of a claim that is to be filled from it, until a call for that claim is served.
    pub restoring: HashMap<String, String>,
    /// Those for which a call was made that had no final error.
    pub accountable: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    /// The volume is made, and the answer is `Internal`.
    FailsFinally,
    /// The same goes on for the volumes that have failed, while the new claim of that name is served.
    IsReused,
    /// The volume is made, and no answer comes.
    IsNeverAnswered,
}

impl Books {
    fn create(
        &mut self,
        request: &csi::CreateVolumeRequest,
        random: &mut fastrand::Rng,
    ) -> Act<csi::CreateVolumeRequest> {
        let (id, claim) =
            (format!("id-{}", request.name), request.parameters.get(CLAIM_NAME).cloned().unwrap_or_default());
        let is_upstreams = request
            .volume_capabilities
            .iter()
            .any(|it| matches!(&it.access_type, Some(AccessType::Mount(mount)) if mount.fs_type == UPSTREAMS_FS_TYPE));
        let act = match self.fates.get(&claim) {
            Some(Fate::IsNeverAnswered) => Act::LoseReply,
            Some(Fate::FailsFinally) => {
                self.failed.insert(id.clone());
                Act::ServeThenFail(Code::Internal)
            }
            Some(Fate::IsReused) if self.failed.contains(&id) => Act::ServeThenFail(Code::Internal),
            // Upstream would delete the shared folder if it had a call open and got an answer now.
            _ if is_upstreams && self.failed.contains(&id) => Act::ServeThenFail(Code::Internal),
            // Creates fare worst, because they are what can leak.
            _ => self.spoil(random.u8(..20), random),
        };
        if !is_upstreams && !matches!(act, Act::ServeThenFail(Code::Internal)) {
            self.accountable.insert(id.clone());
        }
        if matches!(act, Act::Serve | Act::Delay(_)) {
            self.snapshots.restoring.remove(&claim);
        }
        self.folders.insert(id, claim);
        act
    }

    fn delete(&mut self, id: &String, number: usize) {
        let folder = self.folders.get(id);
        let victims = self.wanted.iter().filter(|wanted| *wanted == id || self.folders.get(*wanted) == folder);
        self.deleted_while_wanted
            .extend(victims.map(|wanted| format!("{id} was deleted, and with it the bound or retained {wanted}")));
        if self.attached.contains(id) {
            self.deleted_while_attached.push((id.clone(), number));
        }
        self.accountable.remove(id);
    }

    fn create_snapshot(&mut self, name: &str, random: &mut fastrand::Rng) -> Act<csi::CreateSnapshotRequest> {
        let act = self.spoil(random.u8(..20), random);
        if !matches!(act, Act::ServeThenFail(Code::Internal)) {
            self.snapshots.accountable.insert(format!("cut-{name}"));
        }
        act
    }

    fn delete_snapshot(&mut self, id: &String) {
        if self.snapshots.wanted.contains(id) {
            self.deleted_while_wanted.push(format!("{id} was deleted while in use or retained"));
        }
        if self.snapshots.restoring.values().any(|source| source == id) {
            self.deleted_while_wanted.push(format!("{id} was deleted during a restore"));
        }
    }

    fn spoil<R: Call>(&mut self, roll: u8, random: &mut fastrand::Rng) -> Act<R> {
        let act = match roll {
            _ if self.is_calm => return Act::Serve,
            0..4 => Act::LoseReply,
            4..6 => Act::ServeThenFail(Code::Unavailable),
            6..8 => Act::ServeThenFail(Code::Internal),
            8..14 => Act::Delay(Duration::from_millis(random.u64(..1000))),
            _ => return Act::Serve,
        };
        self.spoilt_replies += 1;
        act
    }
}

/// Has the driver keep the books, and spoil some replies.
pub fn script(driver: &Driver, books: &Arc<Mutex<Books>>, seed: u64) {
    let stream = |number: u64| (books.clone(), fastrand::Rng::with_seed(seed ^ number << 56));
    let (for_creates, mut random) = stream(1);
    driver.script(move |request| for_creates.lock().create(request, &mut random));
    let ((for_deletes, mut random), mut calls) = (stream(2), 0);
    driver.script(move |request: &csi::DeleteVolumeRequest| {
        let mut books = for_deletes.lock();
        books.delete(&request.volume_id, calls);
        calls += 1;
        books.spoil(random.u8(..100), &mut random)
    });
    spoil_some::<csi::ControllerPublishVolumeRequest>(driver, stream(3));
    spoil_some::<csi::ControllerUnpublishVolumeRequest>(driver, stream(4));
    spoil_some::<csi::ControllerExpandVolumeRequest>(driver, stream(5));
    let (for_snapshots, mut random) = stream(6);
    driver.script(move |request: &csi::CreateSnapshotRequest| {
        for_snapshots.lock().create_snapshot(&request.name, &mut random)
    });
    let (for_snapshots, mut random) = stream(7);
    driver.script(move |request: &csi::DeleteSnapshotRequest| {
        let mut books = for_snapshots.lock();
        books.delete_snapshot(&request.snapshot_id);
        books.spoil(random.u8(..100), &mut random)
    });
}

fn spoil_some<R: Call>(driver: &Driver, (books, mut random): (Arc<Mutex<Books>>, fastrand::Rng)) {
    driver.script(move |_: &R| books.lock().spoil(random.u8(..100), &mut random));
}
