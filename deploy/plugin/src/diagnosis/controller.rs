//! The causes that all work of a driver's controller has in common: its Secret, its leader and its errors.

use jiff::{SignedDuration, Timestamp};
use outrigger_common::{
    cluster::{Key, secrets::SecretRef},
    controller::Spec,
    text::sanitize,
};

use super::{
    blocker::{Blocker, suggestion},
    cause::{self, Cause},
};
use crate::{
    cluster::{Failure, Lease, View},
    name::{Name, Resource},
};

/// How far this machine's clock may differ from that of a Lease's holder.
const CLOCK_SLACK: SignedDuration = SignedDuration::from_mins(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Provisioner,
    Attacher,
    Resizer,
    Snapshotter,
    SnapshotController,
}

impl Role {
    pub const OF_DRIVER: [Self; 4] = [Self::Provisioner, Self::Attacher, Self::Resizer, Self::Snapshotter];

    pub fn name(self) -> &'static str {
        match self {
            Self::Provisioner => "provisioner",
            Self::Attacher => "attacher",
            Self::Resizer => "resizer",
            Self::Snapshotter => "snapshotter",
            Self::SnapshotController => "snapshot controller",
        }
    }

    fn lease_name(self, driver: &str) -> Key {
        let name = match self {
            Self::Provisioner => csi_provisioner::Options::lease_name(driver),
            Self::Attacher => csi_attacher::Options::lease_name(driver),
            Self::Resizer => csi_resizer::Options::lease_name(driver),
            Self::Snapshotter => csi_snapshotter::Options::lease_name(driver),
            Self::SnapshotController => snapshot_controller::Options::lease_name(driver),
        };
        sanitize(&name).as_str().into()
    }
}

impl Lease {
    pub fn is_held(&self, now: Timestamp) -> bool {
        !self.holder.is_empty() && now.duration_since(self.expires) < CLOCK_SLACK
    }
}

/// The Lease of a controller's election. A controller that has moved leaves one behind, so the newest counts.
pub fn lease<'a>(view: &mut View<'a>, role: Role, driver: &str) -> Option<(&'a Key, &'a Lease)> {
    let leases = view.referring::<Lease>(&role.lease_name(driver), "")?;
    leases.into_iter().max_by_key(|(_, lease)| lease.expires)
}

/// Something that a controller has yet to do for an object.
pub struct Work<'a> {
    pub object: &'a Name,
    pub since: Option<Timestamp>,
    pub role: Role,
    pub driver: &'a str,
    /// What is to be done, worded to follow "to", such as "create a volume of 1Gi".
    pub task: String,
    pub secret: Option<&'a SecretRef>,
    pub failure: Option<&'a Failure>,
    /// The cause for a failure of no better known kind.
    pub failed: &'static Cause,
}

impl Work<'_> {
    pub fn blocker(&self, view: &mut View) -> Blocker {
        let (cause, detail) = self.explain(view);
        let blocker = cause.at(self.object, self.since, detail).with_error(self.failure);
        // A remedy that tells the reader to retry comes with the command for it.
        if cause.remedy.contains("then retry.") {
            return blocker.with_command(self.object.kubectl("outrigger retry", &[]));
        }
        blocker
    }

    fn explain(&self, view: &mut View) -> (&'static Cause, String) {
        let Self { role, driver, task, failure, .. } = self;
        let who = match role {
            Role::SnapshotController => "The snapshot controller".into(),
            _ => format!("The {} of {driver}", role.name()),
        };
        if let Some(secret) = self.secret.filter(|secret| is_secret_missing(view, secret)) {
            return (cause::SECRET_MISSING, format!("{who} needs the Secret {secret} to {task}."));
        }
        // An error from after the Lease's end shows a controller that now runs without an election.
        if let Some((key, lease)) = lease(view, *role, driver)
            && !lease.is_held(view.now)
            && failure.is_none_or(|it| it.time.is_none_or(|time| time.duration_since(lease.expires) < CLOCK_SLACK))
        {
            return (cause::NO_LEADER, format!("{who} is to {task}, but nobody holds its Lease {key}."));
        }
        match failure {
            Some(failure) if failure.has_code("DeadlineExceeded") => {
                (cause::TIMEOUT, format!("{who} tries to {task}."))
            }
            Some(failure) if failure.message.contains(" is forbidden: User ") => {
                (cause::PERMISSION_MISSING, format!("{who} may not do what it takes to {task}."))
            }
            Some(_) => (self.failed, format!("{who} fails to {task}.")),
            None if *role == Role::SnapshotController && lease(view, *role, driver).is_none() => {
                (cause::UNANSWERED, format!("{who} has yet to {task}. No Lease shows that one is installed."))
            }
            None => match not_installed(view, driver) {
                Some(detail) => (cause::DRIVER_NOT_INSTALLED, detail),
                None => (cause::UNANSWERED, format!("{who} has yet to {task}.")),
            },
        }
    }
}

pub fn is_secret_missing(view: &mut View, secret: &SecretRef) -> bool {
    view.exists(Resource::Secret.named(&Key::new(&secret.namespace, &secret.name))).is_absent()
}

/// A sentence if the cluster shows no trace of the CSI driver. A name with a slash is not that of a CSI driver.
pub fn not_installed(view: &mut View, driver: &str) -> Option<String> {
    let key = Key::from(driver);
    let is_unknown = !driver.is_empty()
        && !driver.contains('/')
        && view.has_listed(Resource::Driver, "")
        && !view.cluster.has(&Resource::Driver.named(&key))
        && view.has_listed(Resource::CsiNode, "")
        && view.cluster.referring(Resource::CsiNode, &key).next().is_none()
        && view.has_listed(Resource::Lease, "")
        && Role::OF_DRIVER.into_iter().all(|role| lease(view, role, driver).is_none());
    let others = view.cluster.names(Resource::Driver).map(Key::as_str);
    is_unknown.then(|| format!("No CSIDriver, CSINode or Lease names {driver}{}", suggestion(driver, others)))
}

/// Whether the node's CSINode is known to lack the driver, or to be absent.
pub fn is_unregistered(view: &mut View, driver: &str, node: &str) -> bool {
    let csi_node = Resource::CsiNode.named(&node.into());
    let lookup = view.exists(csi_node.clone());
    lookup.is_absent() || lookup.found().is_some() && !view.cluster.refers(&csi_node, &driver.into())
}
