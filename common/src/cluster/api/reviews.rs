//! The owner of a controller's permissions, which confirms each refusal and notices each grant by access reviews.
//!
//! An API server that is starting refuses everything until it has loaded the roles, and that must not turn a feature
//! off. So a refusal counts only if a review repeats it after `/readyz` has passed.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::StatusCode;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};

use super::{
    access::{Access, Permission},
    client::Api,
    error::ApiError,
    permissions::{Permissions, Refusal},
    request::Request,
    rule::{Need, Rule},
};
use crate::{
    cluster::{Kind, non_empty},
    retry::{Backoff, LastError},
};

const REVIEW: Kind = Kind::of::<SelfSubjectAccessReview>();
/// Refusals wait for the owner, so a review that hangs is given up.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(5);
/// A request that has been refused for this long counts as confirmed, because `/readyz` may never pass.
const DOUBT_LIMIT: Duration = Duration::from_secs(30);
const RECHECK: Backoff = Backoff { start: Duration::from_secs(1), max: Duration::from_secs(10) };

/// The one task that decides whether a permission is missing.
pub struct PermissionOwner {
    /// Its refusals are returned at once, so that the owner never waits for itself.
    api: Api,
    permissions: Arc<Permissions>,
    refusals: mpsc::UnboundedReceiver<Refusal>,
}

impl PermissionOwner {
    /// Gives a client whose refusals the owner confirms, and reports by `rules`. `lease` names the election's Lease.
    pub fn new(api: &Api, mut rules: Vec<Rule>, lease: &str) -> (Api, Self) {
        rules.push(Rule::new(Need::Optional, "permissions are learnt only from refusals").on(REVIEW, "create"));
        let (sender, refusals) = mpsc::unbounded_channel();
        let permissions = Arc::new(Permissions::new(rules, lease, sender));
        (api.with_permissions(permissions.clone()), Self { api: api.with_own_rate(None), permissions, refusals })
    }

    /// Runs until dropped.
    pub async fn run(self) -> Infallible {
        let Self { api, permissions, mut refusals } = self;
        let confirm = async {
            let mut batch = Vec::new();
            // The permissions hold the sender, so the channel never closes.
            loop {
                refusals.recv_many(&mut batch, usize::MAX).await;
                confirm_all(&api, &permissions, std::mem::take(&mut batch)).await;
            }
        };
        tokio::select! {
            never = confirm => never,
            never = notice_grants(&api, &permissions) => never,
        }
    }
}

/// Refusals that arrive together share their requests.
async fn confirm_all(api: &Api, permissions: &Permissions, refusals: Vec<Refusal>) {
    let mut denied = BTreeSet::new();
    if api.is_ready().await {
        let distinct: BTreeSet<_> = refusals.iter().map(|refusal| &refusal.access).collect();
        let answers = join_all(distinct.iter().map(|access| timeout(REVIEW_TIMEOUT, api.review(access)))).await;
        for (access, answer) in distinct.into_iter().zip(answers) {
            // A server that is ready and refuses even the review has a role for us, and a narrow one.
            if matches!(answer, Ok(Ok(false) | Err(ApiError::MissingPermission(_)))) {
                denied.insert(access.clone());
            }
        }
    }
    for Refusal { access, since, is_confirmed } in refusals {
        let is_missing = denied.contains(&access) || since.elapsed() > DOUBT_LIMIT;
        if is_missing {
            permissions.note_missing(&access);
        }
        let _ = is_confirmed.send(is_missing);
    }
}

async fn notice_grants(api: &Api, permissions: &Permissions) -> Infallible {
    let mut rounds = 0_u32;
    loop {
        if permissions.missing().is_empty() {
            permissions.until(|permissions| !permissions.missing().is_empty()).await;
            rounds = 0;
        }
        rounds = rounds.saturating_add(1);
        sleep(RECHECK.after(rounds)).await;
        for access in permissions.missing() {
            if matches!(timeout(REVIEW_TIMEOUT, api.review(&access)).await, Ok(Ok(true))) {
                permissions.note_granted(&access.permission);
            }
        }
    }
}

impl Api {
    /// Whether the role grants `access`. The API server is asked only if that is not known yet.
    pub async fn may(&self, access: &Access) -> Result<bool, ApiError> {
        let Some(permissions) = &self.permissions else { return self.review(access).await };
        let since = Instant::now();
        loop {
            if let Some(is_granted) = permissions.is_granted(&access.permission) {
                return Ok(is_granted);
            }
            if self.review(access).await? {
                permissions.note_granted(&access.permission);
            } else if permissions.confirm(access.clone(), since).await {
                return Ok(false);
            }
        }
    }

    /// What is known of `permission`, without a request.
    pub fn is_granted(&self, permission: &Permission) -> Option<bool> {
        self.permissions.as_ref()?.is_granted(permission)
    }

    /// Waits until the role is found to lack `permission`.
    pub async fn until_missing(&self, permission: &Permission) {
        match &self.permissions {
            Some(permissions) => permissions.until(|known| known.is_granted(permission) == Some(false)).await,
            None => std::future::pending().await,
        }
    }

    /// Waits while the role is known to lack `permission`.
    pub async fn until_granted(&self, permission: &Permission) {
        if let Some(permissions) = &self.permissions {
            permissions.until(|known| known.is_granted(permission) != Some(false)).await;
        }
    }

    /// Waits until the role grants all of `needs`.
    pub(crate) async fn until_permitted(&self, needs: &[Access]) {
        let api = self.with_own_rate(None);
        let mut last_error = LastError::default();
        loop {
            let answers = join_all(needs.iter().map(|access| api.may(access))).await;
            let Some(error) = answers.into_iter().find_map(Result::err) else { break };
            if api.fails_only_reviews(&error).await {
                break;
            }
            if last_error.is_new(&error) {
                tracing::warn!(err = %error, "Cannot check the permissions; trying again");
            }
            sleep(RECHECK.start).await;
        }
        for access in needs {
            api.until_granted(&access.permission).await;
        }
    }

    /// Upstream needs no reviews, so a cluster that does not answer them must not hold the work up.
    async fn fails_only_reviews(&self, error: &ApiError) -> bool {
        match error.code() {
            Some(code) => code != StatusCode::UNAUTHORIZED,
            None => self.is_ready().await,
        }
    }

    async fn review(&self, access: &Access) -> Result<bool, ApiError> {
        let Access { permission, namespace, name } = access.clone();
        let attributes = ResourceAttributes {
            verb: Some(permission.verb.into()),
            resource: Some(permission.plural().into()),
            subresource: permission.resource.split_once('/').map(|(_, subresource)| subresource.into()),
            group: Some(permission.group),
            namespace: non_empty(namespace),
            name: non_empty(name),
            ..Default::default()
        };
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        // A review is not stored, so its reply has no name or version for `Self::create` to check.
        let request = Request::create(REVIEW, "", &review)?;
        let answer: SelfSubjectAccessReview = Box::pin(self.fetch(&request)).await?.decode()?;
        Ok(answer.status.is_some_and(|status| status.allowed))
    }
}
