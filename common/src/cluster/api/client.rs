//! Sends one request: in its turn, within a deadline, and again when the API server asks for that.

use std::{pin::pin, sync::Arc, time::Duration};

use http::{Response, StatusCode, header};
use http_body_util::BodyExt;
use kube::client::Body;
use metrics::{counter, histogram};
use tokio::time::{Instant, sleep, timeout};

use super::{
    access::Permission,
    connect::{Channel, Credentials, Transport},
    error::ApiError,
    meter::Meter,
    permissions::Permissions,
    rate_limiter::{Permit, Priority, Rate, RateLimiter},
    request::Request,
    share::{Open, Share},
    warnings::Warnings,
    wire::{Encoded, Format, check_size},
};
use crate::cluster::{Accept, Kind};

/// A little over the API server's own limit.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(65);
/// A request that has had no answer for this long is logged.
const HANG: Duration = Duration::from_secs(15);
const MAX_ATTEMPTS: u32 = 10;
/// A healthy API server asks for a pause now and then, as when it fills a cache, but not this often for one request.
const LASTING_ATTEMPTS: u32 = 5;
const MAX_RETRY_AFTER: Duration = Duration::from_mins(5);
const READINESS_TIMEOUT: Duration = Duration::from_secs(5);

/// The API client. Clones share their connections and their rate limit.
#[derive(Clone)]
pub struct Api {
    transport: Arc<Transport>,
    /// For the metrics.
    host: Arc<str>,
    channel: Channel,
    watch_channel: Channel,
    limiter: Arc<RateLimiter>,
    priority: Priority,
    /// None in a tool, which takes each refusal as it comes.
    pub(super) permissions: Option<Arc<Permissions>>,
    warnings: Arc<Warnings>,
    accept: Accept,
}

/// A successful reply whose body is still to be read.
pub(super) struct Reply<'a> {
    pub body: Body,
    pub format: Format,
    /// When the request left, after any wait for the rate limit.
    pub sent: Instant,
    pub meter: Meter,
    share: &'a Share,
    _permit: Option<Permit<'a>>,
    _open: Option<Open<'a>>,
}

impl Reply<'_> {
    /// The next piece of the body, or `None` at its end.
    pub async fn next_chunk(&mut self) -> Result<Option<bytes::Bytes>, ApiError> {
        let chunk = with_deadline(next_chunk(&mut self.body)).await?;
        self.share.note_progress();
        Ok(chunk)
    }
}

impl Api {
    /// Loads the credentials. No request is sent yet.
    pub async fn connect(credentials: Credentials, program: &str, rate: Option<Rate>) -> anyhow::Result<Self> {
        let user_agent = format!("{program}/{} (outrigger)", crate::process::VERSION);
        Ok(Self::new(Transport::connect(credentials, &user_agent).await?, rate))
    }

    pub(super) fn new(transport: Transport, rate: Option<Rate>) -> Self {
        Self {
            host: transport.host().into(),
            transport: transport.into(),
            channel: Channel::Requests,
            watch_channel: Channel::Watches,
            limiter: Arc::new(RateLimiter::new(rate)),
            priority: Priority::Normal,
            permissions: None,
            warnings: Warnings::new().into(),
            accept: Accept::Json,
        }
    }

    /// The namespace of the kubeconfig's context, or of the pod.
    pub fn default_namespace(&self) -> String {
        self.transport.default_namespace()
    }

    /// A client with a rate limit of its own, which neither spends this one's nor waits behind it.
    #[must_use]
    pub fn with_own_rate(&self, rate: Option<Rate>) -> Self {
        Self { limiter: Arc::new(RateLimiter::new(rate)), ..self.clone() }
    }

    /// A client for the election. It has a connection of its own too, so a renewal never waits for a stream.
    #[must_use]
    pub(crate) fn for_election(&self) -> Self {
        Self { channel: Channel::Lease, ..self.with_own_rate(None) }
    }

    /// A client whose watches take the connection of its lists. Behind a load balancer, they then reach one API server.
    #[must_use]
    pub(crate) fn watching_where_it_lists(&self) -> Self {
        Self { watch_channel: self.channel, ..self.clone() }
    }

    /// A client for Events, which takes only what this one leaves of the rate limit.
    #[must_use]
    pub(crate) fn in_background(&self) -> Self {
        Self { priority: Priority::Background, ..self.clone() }
    }

    pub(super) fn with_permissions(&self, permissions: Arc<Permissions>) -> Self {
        Self { permissions: Some(permissions), ..self.clone() }
    }

    /// A client that asks for objects in another form than JSON. Read them with [`Encoded::object`] or [`Encoded::meta`].
    #[must_use]
    pub fn accepting(&self, accept: Accept) -> Self {
        Self { accept, ..self.clone() }
    }

    /// The share of the resource that `request` is for.
    pub(super) fn share(&self, request: &Request) -> Arc<Share> {
        self.limiter.share(&request.permission, self.priority)
    }

    /// The share that the lists of `kind` have.
    pub(crate) fn share_of_lists(&self, kind: Kind) -> Arc<Share> {
        self.limiter.share(&Permission::new("list", kind), self.priority)
    }

    /// Sends `request`, and reads its whole reply.
    pub(super) async fn fetch(&self, request: &Request) -> Result<Encoded<'static>, ApiError> {
        let share = self.share(request);
        let fetch = async {
            let mut reply = self.open(request, &share).await?;
            let body = with_deadline(read_all(&mut reply.body)).await?;
            reply.meter.record_response(body.len());
            Ok(Encoded::from_body(reply.format, &body)?.to_static())
        };
        let is_read = request.http.method().is_safe();
        tokio::select! {
            biased;
            outcome = fetch => outcome,
            error = share.until_displaced(), if is_read => Err(error),
            error = share.until_write_is_displaced(), if !is_read => Err(error),
        }
    }

    /// Sends `request` until it succeeds, or fails in a way that another attempt would not mend.
    pub(super) async fn open<'a>(&'a self, request: &Request, share: &'a Share) -> Result<Reply<'a>, ApiError> {
        // As in client-go, a watch is outside the rate limit.
        let is_watch = request.permission.verb == "watch";
        let channel = if is_watch { self.watch_channel } else { self.channel };
        let mut attempts = 0;
        let mut first_refused = None;
        let mut open = None;
        let mut meter = Meter::start(&self.host, request);
        loop {
            let permit = if is_watch { None } else { Some(self.admit(share, attempts > 0, &meter).await) };
            open.get_or_insert_with(|| share.open());
            attempts += 1;
            let sent = Instant::now();
            let response = reporting_a_hang(share, pin!(self.send(channel, request, &mut meter))).await?;
            let format = Format::of(response.headers());
            let pause = requested_pause(&response);
            if let Some(pause) = pause {
                let is_lasting = share.slow_down(pause) || attempts >= LASTING_ATTEMPTS;
                share.report(&format!("{}, with a pause of {pause:?}", response.status()), is_lasting);
            } else {
                share.note_progress();
            }
            let error = match self.check(request, response, &meter).await {
                Ok(body) => return Ok(Reply { body, format, sent, meter, share, _permit: permit, _open: open }),
                Err(error) => error,
            };
            drop(permit);
            match pause {
                Some(pause) if is_watch && attempts < MAX_ATTEMPTS => sleep(pause).await,
                Some(_) if attempts < MAX_ATTEMPTS => {}
                None if error.lacks_permission() && self.doubts(request, *first_refused.get_or_insert(sent)).await => {}
                _ => return Err(error),
            }
        }
    }

    async fn admit<'a>(&'a self, share: &'a Share, is_retry: bool, meter: &Meter) -> Permit<'a> {
        let arrived = Instant::now();
        let permit = self.limiter.admit(share, self.priority, is_retry).await;
        histogram!("csi_sidecar_api_throttled_seconds").record(arrived.elapsed());
        meter.record_rate_limit(arrived.elapsed());
        permit
    }

    async fn send(&self, channel: Channel, request: &Request, meter: &mut Meter) -> Result<Response<Body>, ApiError> {
        let response = with_deadline(async {
            self.transport
                .send(channel, &request.accepting(self.accept))
                .await
                .map_err(|error| ApiError::unreachable(&*error))
        })
        .await;
        meter.record_attempt(response.as_ref().ok().map(Response::status));
        if let Ok(response) = &response {
            self.warnings.report(&request.permission, response.headers());
        }
        let Permission { verb, resource, .. } = &request.permission;
        let code = response.as_ref().map_or_else(|_| "none".to_owned(), |response| response.status().as_str().into());
        tracing::trace!(verb, path = %request.http.uri(), code, "API request");
        counter!("csi_sidecar_api_requests_total", "code" => code, "resource" => resource.clone(), "verb" => *verb)
            .increment(1);
        response
    }

    /// Turns a failed reply into its error, and notes what the reply shows of the role.
    async fn check(&self, request: &Request, response: Response<Body>, meter: &Meter) -> Result<Body, ApiError> {
        let (code, format) = (response.status(), Format::of(response.headers()));
        let mut body = response.into_body();
        if code.is_success() {
            self.note_granted(request);
            return Ok(body);
        }
        let text = with_deadline(read_all(&mut body)).await?;
        meter.record_response(text.len());
        let status = Encoded::from_body(format, &text).and_then(|body| body.status());
        let error = ApiError::from_reply(code, status.ok(), &text, &request.permission, &request.name);
        if error.is_not_found() || error.is_conflict() {
            self.note_granted(request);
        }
        Err(error)
    }

    fn note_granted(&self, request: &Request) {
        if let Some(permissions) = &self.permissions {
            permissions.note_granted(&request.permission);
        }
    }

    /// Whether the owner of the permissions does not believe that the role forbids `request`.
    async fn doubts(&self, request: &Request, since: Instant) -> bool {
        let Some(permissions) = &self.permissions else { return false };
        !permissions.confirm(request.access(), since).await
    }

    /// Whether `/readyz` passes.
    pub(super) async fn is_ready(&self) -> bool {
        match Request::non_resource("readyz", "/readyz") {
            Ok(request) => self.answers(&request).await,
            Err(_) => false,
        }
    }

    /// Whether one attempt, outside the rate limit, succeeds soon. A gateway that does not know the path counts too.
    pub(super) async fn answers(&self, request: &Request) -> bool {
        let mut meter = Meter::start(&self.host, request);
        match timeout(READINESS_TIMEOUT, Box::pin(self.send(self.channel, request, &mut meter))).await {
            Ok(Ok(response)) => response.status().is_success() || response.status() == StatusCode::NOT_FOUND,
            Ok(Err(_)) | Err(_) => false,
        }
    }
}

async fn reporting_a_hang<T>(share: &Share, mut request: impl Future<Output = T> + Unpin) -> T {
    if let Ok(outcome) = timeout(HANG, &mut request).await {
        return outcome;
    }
    share.report(&format!("no answer for {HANG:?}"), true);
    request.await
}

fn requested_pause(response: &Response<Body>) -> Option<Duration> {
    let seconds =
        response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
    let seconds = match response.status() {
        StatusCode::TOO_MANY_REQUESTS => seconds.unwrap_or(1),
        status if status.is_server_error() => seconds?,
        _ => return None,
    };
    Some(Duration::from_secs(seconds).min(MAX_RETRY_AFTER))
}

/// The next piece of a body, or `None` at its end.
pub(super) async fn next_chunk(body: &mut Body) -> Result<Option<bytes::Bytes>, ApiError> {
    Ok(body.frame().await.transpose()?.map(|frame| frame.into_data().unwrap_or_default()))
}

async fn read_all(body: &mut Body) -> Result<Vec<u8>, ApiError> {
    let mut bytes = Vec::new();
    while let Some(chunk) = next_chunk(body).await? {
        bytes.extend_from_slice(&chunk);
        check_size(bytes.len())?;
    }
    Ok(bytes)
}

async fn with_deadline<T>(request: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    timeout(REQUEST_TIMEOUT, request).await.map_err(|elapsed| ApiError::unreachable(&elapsed))?
}
