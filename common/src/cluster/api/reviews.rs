//! Asks the API server what the role allows, where the refusal of a real request would come too late or never.

use std::{convert::Infallible, time::Duration};

use futures_util::future::join_all;
use http::StatusCode;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use tokio::time::sleep;

use super::{
    client::{Api, Refusals},
    error::ApiError,
    permissions::Access,
    request::Request,
};
use crate::{
    cluster::{Kind, non_empty},
    retry::LastError,
};

const STARTUP_RECHECK: Duration = Duration::from_secs(2);
const MISSING_RULE_RECHECK: Duration = Duration::from_secs(20);

impl Api {
    /// Whether the role allows `access`. A refusal is reported like that of a real request.
    pub async fn may(&self, access: &Access) -> Result<bool, ApiError> {
        let mut refusals = Refusals::default();
        loop {
            if self.review(access).await? {
                self.permissions.allowed(&access.rule);
                return Ok(true);
            }
            if self.confirm_refusal(access, &mut refusals).await {
                return Ok(false);
            }
        }
    }

    /// Like [`Self::may`], but reports nothing. It is for a rule that upstream's stock role lacks too.
    pub async fn review(&self, access: &Access) -> Result<bool, ApiError> {
        let Access { rule, namespace, name } = access.clone();
        let attributes = ResourceAttributes {
            verb: Some(rule.verb.into()),
            resource: Some(rule.plural().into()),
            subresource: rule.resource.split_once('/').map(|(_, subresource)| subresource.into()),
            group: Some(rule.group),
            namespace: non_empty(namespace),
            name: non_empty(name),
            ..Default::default()
        };
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        // A review is not stored, so its reply has no name or version for `Self::create` to check.
        let request = Request::create(Kind::of::<SelfSubjectAccessReview>(), "", &review)?;
        let reply = self.optional("permissions are learnt only from refusals").fetch(&request).await?;
        let answer: SelfSubjectAccessReview = reply.decode()?;
        Ok(answer.status.is_some_and(|status| status.allowed))
    }

    /// Waits until the role allows all of `needs`.
    pub(crate) async fn until_permitted(&self, needs: &[Access]) {
        let api = self.with_own_rate(None).if_forbidden("this replica is not ready, and waits");
        let mut last_error = LastError::default();
        loop {
            let mut is_permitted = true;
            for answer in join_all(needs.iter().map(|access| api.may(access))).await {
                match answer {
                    Ok(is_allowed) => is_permitted &= is_allowed,
                    Err(error) if api.fails_only_reviews(&error).await => {}
                    Err(error) => {
                        is_permitted = false;
                        if last_error.is_new(&error) {
                            tracing::warn!(err = %error, "Cannot check the permissions; trying again");
                        }
                    }
                }
            }
            if is_permitted {
                return;
            }
            sleep(STARTUP_RECHECK).await;
        }
    }

    /// Upstream needs no reviews, so a cluster that does not answer them must not hold the work up.
    async fn fails_only_reviews(&self, error: &ApiError) -> bool {
        match error.code() {
            Some(code) => code != StatusCode::UNAUTHORIZED,
            None => self.is_ready().await,
        }
    }

    /// Notices the grant of a missing rule that no request asks for again.
    pub(crate) async fn recheck_missing_rules(&self) -> Infallible {
        loop {
            sleep(MISSING_RULE_RECHECK).await;
            for access in self.permissions.missing() {
                if self.review(&access).await.is_ok_and(|is_allowed| is_allowed) {
                    self.permissions.allowed(&access.rule);
                }
            }
        }
    }
}
