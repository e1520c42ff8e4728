//! The paced API client.

#[cfg_attr(all(not(test), feature = "testing"), expect(dead_code, reason = "only its own tests use a mock client"))]
mod connect;
mod error;
mod items;
mod listing;
mod pacer;
mod permissions;
mod readiness;
mod request;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Response, StatusCode, header};
use http_body_util::BodyExt;
use kube::client::Body;
use metrics::{counter, histogram};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

pub(crate) use self::listing::Freshness;
pub use self::{
    connect::Credentials,
    error::ApiError,
    pacer::Rate,
    request::{Part, Patch, Selection},
};
use self::{
    connect::{Channel, Transport},
    pacer::{Pacer, Permit, Priority},
    permissions::{Permissions, Rule},
    readiness::Doubt,
    request::Request,
};
use super::{Key, Kind, Object};

/// A little over the API server's own limit.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(65);
const MAX_ATTEMPTS: u32 = 10;

#[derive(Clone)]
pub struct Api {
    transport: Arc<Transport>,
    pacer: Arc<Pacer>,
    priority: Priority,
    permissions: Arc<Permissions>,
    consequence: &'static str,
}

/// A reply's body. It has no `Debug`, because it may be a Secret.
pub struct Reply(pub(crate) Bytes);

impl Reply {
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        Ok(serde_json::from_slice(&self.0)?)
    }
}

impl Api {
    pub async fn connect(credentials: Credentials, program: &str, rate: Option<Rate>) -> anyhow::Result<Self> {
        let user_agent = format!("{program}/{} (outrigger)", crate::process::VERSION);
        Ok(Self {
            transport: Transport::connect(credentials, &user_agent).await?.into(),
            pacer: Arc::new(Pacer::new(rate)),
            priority: Priority::Normal,
            permissions: Arc::default(),
            consequence: "the operations that need it fail and are tried again",
        })
    }

    /// A client on the same connection that neither spends this one's budget nor waits behind it.
    #[must_use]
    pub fn with_own_budget(&self, rate: Option<Rate>) -> Self {
        Self { pacer: Arc::new(Pacer::new(rate)), ..self.clone() }
    }

    /// A client that takes only the budget that this one leaves.
    #[must_use]
    pub fn with_spare_budget(&self) -> Self {
        Self { priority: Priority::Spare, ..self.clone() }
    }

    /// A client that, when it lacks a permission, logs `consequence` with the missing rule.
    #[must_use]
    pub fn if_forbidden(&self, consequence: &'static str) -> Self {
        Self { consequence, ..self.clone() }
    }

    /// `None` if the object does not exist.
    pub async fn get<O: Object>(&self, key: &Key) -> Result<Option<O>, ApiError> {
        self.get_raw(O::KIND, key).await?.map(|reply| reply.decode()).transpose()
    }

    pub async fn get_raw(&self, kind: Kind, key: &Key) -> Result<Option<Reply>, ApiError> {
        unless_absent(self.exchange(&Request::get(kind, key)?).await)
    }

    /// Reads an object of a kind that only discovery can describe, such as an owner.
    pub async fn get_by_reference(&self, api_version: &str, kind: &str, key: &Key) -> Result<Option<Reply>, ApiError> {
        let Some(plural) = self.discover(api_version, kind).await? else { return Ok(None) };
        unless_absent(self.exchange(&Request::get_discovered(api_version, &plural, key)?).await)
    }

    pub async fn create(&self, kind: Kind, namespace: &str, object: &Value) -> Result<Reply, ApiError> {
        self.exchange(&Request::create(kind, namespace, object)?).await
    }

    /// `object` is the raw JSON that was read: its `resourceVersion` guards the write, and unknown fields survive.
    pub async fn update(&self, kind: Kind, key: &Key, object: &Value) -> Result<Reply, ApiError> {
        self.exchange(&Request::update(kind, key, object)?).await
    }

    /// Reads, lets `change` edit the raw JSON, and writes it back if `change` says so; afresh after a conflict.
    /// Gives the object as it then stands, or `None` if it does not exist.
    pub async fn edit(
        &self,
        kind: Kind,
        key: &Key,
        change: impl Fn(&mut Value) -> bool,
    ) -> Result<Option<Reply>, ApiError> {
        let mut attempts = 1..MAX_ATTEMPTS;
        loop {
            let Some(current) = self.get_raw(kind, key).await? else { return Ok(None) };
            let mut object = Value::Object(current.decode()?);
            if !change(&mut object) {
                return Ok(Some(current));
            }
            match self.update(kind, key, &object).await {
                Err(error) if error.is_conflict() && attempts.next().is_some() => {}
                outcome => return unless_absent(outcome),
            }
        }
    }

    pub async fn patch(&self, kind: Kind, key: &Key, part: Part, patch: &Patch) -> Result<Reply, ApiError> {
        self.exchange(&Request::patch(kind, key, patch)?.on(part)).await
    }

    /// `None` if the object was gone already.
    pub async fn delete(&self, kind: Kind, key: &Key, preconditions: &Value) -> Result<Option<Reply>, ApiError> {
        unless_absent(self.exchange(&Request::delete(kind, key, preconditions)?).await)
    }

    /// Whether discovery lists `kind`.
    pub async fn serves(&self, kind: Kind) -> Result<bool, ApiError> {
        Ok(self.discover(kind.api_version, kind.name).await?.is_some())
    }

    /// The resource under which a kind is served.
    async fn discover(&self, api_version: &str, kind: &str) -> Result<Option<String>, ApiError> {
        let Some(reply) = unless_absent(self.exchange(&Request::discovery(api_version)).await)? else {
            return Ok(None);
        };
        let list: Value = reply.decode()?;
        let resources = list["resources"].as_array().into_iter().flatten().filter(|resource| resource["kind"] == kind);
        Ok(resources
            .filter_map(|resource| resource["name"].as_str())
            .find(|name| !name.contains('/'))
            .map(String::from))
    }

    /// Asks whether the role allows `verb` on a cluster-wide kind, for when trying would be too late.
    pub async fn may(&self, verb: &'static str, kind: Kind) -> Result<bool, ApiError> {
        const REVIEW: Kind =
            Kind::cluster_wide("authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews");
        let attributes = json!({"verb": verb, "group": kind.group(), "resource": kind.plural});
        let review =
            json!({"apiVersion": REVIEW.api_version, "kind": REVIEW.name, "spec": {"resourceAttributes": attributes}});
        let rule = Rule { verb, group: kind.group().into(), resource: kind.plural.into() };
        let mut doubt = Doubt::default();
        while self.create(REVIEW, "", &review).await?.decode::<Value>()?["status"]["allowed"] != true {
            if self.believes_refusal(&rule, &mut doubt).await {
                return Ok(false);
            }
        }
        self.permissions.allowed(&rule);
        Ok(true)
    }

    async fn exchange(&self, request: &Request) -> Result<Reply, ApiError> {
        let (body, _permit) = self.open(request).await?;
        in_time(read(body)).await.map(Reply)
    }

    /// Sends a request in its turn, and again when the server asks for that.
    async fn open(&self, request: &Request) -> Result<(Body, Permit<'_>), ApiError> {
        let (mut attempts, mut doubt) = (1..MAX_ATTEMPTS, Doubt::default());
        loop {
            let arrived = Instant::now();
            let permit = self.pacer.admit(self.priority).await;
            let sent = Instant::now();
            histogram!("csi_sidecar_api_throttled_seconds").record(sent - arrived);
            let outcome = in_time(self.send(request)).await;
            match outcome {
                Err(Failure { try_again: true, .. }) if attempts.next().is_some() => {}
                Err(Failure { error, .. }) if error.lacks_permission() => {
                    drop(permit);
                    if self.believes_refusal(&request.rule, &mut doubt).await {
                        return Err(error);
                    }
                }
                outcome => return outcome.map(|body| (body, permit)).map_err(|failure| failure.error),
            }
        }
    }

    async fn send(&self, request: &Request) -> Result<Body, Failure> {
        let channel = match request.rule.verb {
            "watch" => Channel::Watches,
            _ if request.rule.resource == "leases" => Channel::Lease,
            _ => Channel::Requests,
        };
        let response = Box::pin(self.transport.send(channel, &request.to_http()?)).await;
        let rule = &request.rule;
        let code = response.as_ref().map_or_else(|_| "none".to_owned(), |response| response.status().as_str().into());
        tracing::trace!(verb = rule.verb, path = request.path, code, "API request");
        counter!("csi_sidecar_api_requests_total", "code" => code, "resource" => rule.resource.clone(), "verb" => rule.verb)
            .increment(1);

        let response = response.map_err(|error| ApiError::unreachable(&*error))?;
        let pause = requested_pause(&response);
        match pause {
            Some(pause) => self.pacer.slow_down(pause),
            None => self.pacer.speed_up(),
        }
        let status = response.status();
        if status.is_success() {
            self.permissions.allowed(rule);
            return Ok(response.into_body());
        }
        let error = ApiError::from_status(Some(status), &read(response.into_body()).await?);
        if error.is_not_found() || error.is_conflict() {
            self.permissions.allowed(rule);
        }
        Err(Failure { error, try_again: pause.is_some() })
    }
}

struct Failure {
    error: ApiError,
    try_again: bool,
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self { error, try_again: false }
    }
}

fn requested_pause(response: &Response<Body>) -> Option<Duration> {
    let seconds =
        response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
    let seconds = match response.status() {
        StatusCode::TOO_MANY_REQUESTS => seconds.unwrap_or(1),
        status if status.is_server_error() => seconds?,
        _ => return None,
    };
    Some(Duration::from_secs(seconds.min(300)))
}

async fn read(body: Body) -> Result<Bytes, ApiError> {
    Ok(body.collect().await?.to_bytes())
}

async fn in_time<T, E: From<ApiError>>(request: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    timeout(REQUEST_TIMEOUT, request).await.map_err(|elapsed| ApiError::unreachable(&elapsed))?
}

fn unless_absent(outcome: Result<Reply, ApiError>) -> Result<Option<Reply>, ApiError> {
    match outcome {
        Err(error) if error.is_not_found() => Ok(None),
        outcome => outcome.map(Some),
    }
}
