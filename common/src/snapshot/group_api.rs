//! Finds out whether the cluster has group snapshots, and at which version.

use std::time::Duration;

use http::StatusCode;
use tokio::time::sleep;

use super::{
    gate::GroupSwitch,
    kind::{GROUP_CONTENT, GROUP_VERSIONS},
};
use crate::{
    cluster::{
        Kind,
        api::{Access, Api, ApiError, ServedVersion},
    },
    retry::{Backoff, LastError},
};

const RECHECK: Backoff = Backoff { start: Duration::from_secs(2), max: Duration::from_secs(10) };

/// Why groups cannot be served.
#[derive(Clone, Debug, thiserror::Error)]
pub enum NoGroups {
    /// No version that we can use is served.
    #[error("their CRDs are not installed, or are older than those of release 8.4")]
    NotServed,
    /// The role has no rule for the kind of this plural.
    #[error("the role may not list {0}")]
    Forbidden(&'static str),
    /// Groups may exist, but this kind cannot be read, as when its conversion webhook is down.
    #[error("cannot list {}: {}", .0.plural, .1)]
    Unreadable(Kind, ApiError),
}

/// Waits until all of `kinds` can be listed, and gives their API version. Each new obstacle is logged once, and told to
/// `notice`.
pub async fn until_groups_are_served(
    api: &Api,
    kinds: &[Kind],
    switch: GroupSwitch,
    notice: impl Fn(&NoGroups),
) -> &'static str {
    let mut last_obstacle = LastError::default();
    let mut failures = 0_u32;
    loop {
        let found = match first_forbidden(api, kinds).await {
            Some(kind) => Err(NoGroups::Forbidden(kind.plural)),
            None => listable_version(api, kinds).await,
        };
        let obstacle = match found {
            Ok(version) if failures == 0 => return version,
            Ok(version) => {
                tracing::info!(version, "Group snapshots are on");
                return version;
            }
            Err(obstacle) => obstacle,
        };
        if last_obstacle.is_new(&obstacle) {
            if switch == GroupSwitch::On || matches!(obstacle, NoGroups::Unreadable(..)) {
                tracing::warn!(cause = %obstacle, "Group snapshots are off until that changes");
            } else {
                tracing::info!(cause = %obstacle, "Group snapshots are off until that changes");
            }
            notice(&obstacle);
        }
        failures = failures.saturating_add(1);
        sleep(RECHECK.after(failures)).await;
    }
}

/// A role without the group rules is normal, so it is learnt from a review and not from a refused request.
async fn first_forbidden(api: &Api, kinds: &[Kind]) -> Option<Kind> {
    for kind in kinds {
        if api.may(&Access::new("list", *kind)).await.is_ok_and(|is_allowed| !is_allowed) {
            return Some(*kind);
        }
    }
    None
}

async fn listable_version(api: &Api, kinds: &[Kind]) -> Result<&'static str, NoGroups> {
    let versions = GROUP_VERSIONS.map(|api_version| Kind { api_version, ..GROUP_CONTENT });
    let api_version = ServedVersion::among(&versions).choose(api).await.api_version;
    for kind in kinds {
        let kind = Kind { api_version, ..*kind };
        api.check_listable(kind).await.map_err(|error| match error.code() {
            Some(StatusCode::NOT_FOUND) => NoGroups::NotServed,
            Some(StatusCode::FORBIDDEN) => NoGroups::Forbidden(kind.plural),
            _ => NoGroups::Unreadable(kind, error),
        })?;
    }
    Ok(api_version)
}
