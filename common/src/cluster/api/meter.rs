//! Records one request in the `rest_client_*` metrics, as client-go does.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use metrics::{Label, counter, histogram};
use tokio::time::Instant;

use super::request::Request;

/// Lasts from before a request's first wait for the rate limit until its reply has been read, and then records that time.
pub struct Meter {
    host: Arc<str>,
    method: Arc<str>,
    /// A watch is counted, but has neither a duration nor sizes.
    is_watch: bool,
    request_bytes: usize,
    has_been_sent: bool,
    started: Instant,
}

impl Meter {
    pub fn start(host: &Arc<str>, request: &Request) -> Self {
        Self {
            host: host.clone(),
            method: request.http.method().as_str().into(),
            is_watch: request.permission.verb == "watch",
            request_bytes: request.http.body().len(),
            has_been_sent: false,
            started: Instant::now(),
        }
    }

    pub fn record_rate_limit(&self, wait: Duration) {
        self.observe("rest_client_rate_limiter_duration_seconds", wait.as_secs_f64());
    }

    /// `status` is `None` if no answer came.
    pub fn record_attempt(&mut self, status: Option<StatusCode>) {
        let code = status.as_ref().map_or("<error>", StatusCode::as_str);
        let labels = |method_key| {
            let (host, method) = (Label::new("host", self.host.clone()), Label::new(method_key, self.method.clone()));
            vec![Label::new("code", code.to_owned()), host, method]
        };
        counter!("rest_client_requests_total", labels("method")).increment(1);
        if self.has_been_sent {
            counter!("rest_client_request_retries_total", labels("verb")).increment(1);
        }
        self.has_been_sent = true;
        self.observe_size("rest_client_request_size_bytes", self.request_bytes);
    }

    pub fn record_response(&self, bytes: usize) {
        self.observe_size("rest_client_response_size_bytes", bytes);
    }

    fn observe_size(&self, name: &'static str, bytes: usize) {
        self.observe(name, u32::try_from(bytes).unwrap_or(u32::MAX).into());
    }

    fn observe(&self, name: &'static str, value: f64) {
        if !self.is_watch {
            histogram!(name, "host" => self.host.clone(), "verb" => self.method.clone()).record(value);
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.observe("rest_client_request_duration_seconds", self.started.elapsed().as_secs_f64());
    }
}
