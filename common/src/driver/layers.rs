//! The tower stack that every CSI call passes: metrics, logs, deadline, wire.

use std::task::{Context, Poll};

use base64::Engine;
use futures_util::future::{BoxFuture, FutureExt};
use outrigger_proto::{Rpc, STRIPPED};
use tokio::time::Instant;
use tower::{Service, ServiceBuilder};

use super::{CallError, Code, Meter, Origin, Timeout, grpc, sanitize::Sanitized};
use crate::{process::flags::Limit, text};

/// A request, with what the layers need to know about it.
pub struct Call<R> {
    pub request: R,
    pub origin: Origin,
    pub timeout: Timeout,
}

pub type Stack = Measured<Logged<Deadline<Wire>>>;

pub fn stack(wire: Wire, meter: &Meter, reply_log_limit: Limit) -> Stack {
    ServiceBuilder::new()
        .layer_fn(|inner| Measured { inner, meter: meter.clone() })
        .layer_fn(|inner| Logged { inner, reply_log_limit })
        .layer_fn(|inner| Deadline { inner })
        .service(wire)
}

type Answer<R> = BoxFuture<'static, Result<<R as Rpc>::Reply, CallError>>;

/// Makes `$layer` a service for every CSI call. None is ever busy: HTTP/2 queues the streams itself.
macro_rules! service {
    ($layer:ident $(<$inner:ident>)?, |$this:ident, $call:ident| $body:block) => {
        impl<R: Rpc $(, $inner: Service<Call<R>, Future = Answer<R>, Response = R::Reply, Error = CallError>)?>
            Service<Call<R>> for $layer $(<$inner>)?
        {
            type Response = R::Reply;
            type Error = CallError;
            type Future = Answer<R>;

            fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), CallError>> {
                Poll::Ready(Ok(()))
            }

            fn call(&mut $this, $call: Call<R>) -> Answer<R> {
                $body.boxed()
            }
        }
    };
}

/// Records each call in the metrics.
#[derive(Clone)]
pub struct Measured<S> {
    inner: S,
    meter: Meter,
}

service!(Measured<S>, |self, call| {
    let (meter, origin, started) = (self.meter.clone(), call.origin, Instant::now());
    self.inner.call(call).inspect(move |answer| {
        let code = answer.as_ref().map_or_else(|error| error.code, |_| Code::OK);
        meter.observe(R::PATH, code, origin, started.elapsed());
    })
});

/// Logs each call, and removes the request's secrets from the driver's error.
#[derive(Clone)]
pub struct Logged<S> {
    inner: S,
    reply_log_limit: Limit,
}

service!(Logged<S>, |self, call| {
    tracing::trace!(method = R::PATH, request = ?call.request, "GRPC call");
    let (secrets, limit) = (call.request.secret_values(), self.reply_log_limit);
    self.inner.call(call).map(move |mut answer| {
        match &mut answer {
            Ok(reply) => {
                tracing::trace!(
                    method = R::PATH,
                    response = cap(scrub(format!("{reply:?}"), &secrets), limit),
                    "GRPC response"
                );
            }
            Err(error) => {
                // The text goes on to events and statuses, so it is cleaned here, once.
                error.message = scrub(std::mem::take(&mut error.message), &secrets);
                tracing::trace!(method = R::PATH, err = %error, "GRPC response");
            }
        }
        answer
    })
});

/// Fails a call with `DeadlineExceeded` once its timeout has passed.
#[derive(Clone)]
pub struct Deadline<S> {
    inner: S,
}

service!(Deadline<S>, |self, call| {
    let (timeout, deadline) = (call.timeout, Instant::now() + call.timeout.duration);
    tokio::time::timeout_at(deadline, self.inner.call(call)).map(move |answer| match answer {
        // The driver knows the deadline too, and may be the first to hang up.
        Ok(Err(CallError { code: Code::CANCELED | Code::UNAVAILABLE, .. })) if Instant::now() >= deadline => {
            Err(timeout.expired())
        }
        Ok(answer) => answer,
        Err(_) => Err(timeout.expired()),
    })
});

/// Sends each call to the driver.
#[derive(Clone)]
pub enum Wire {
    Grpc(Sanitized),
    #[cfg(feature = "testing")]
    InMemory(super::in_memory::Driver),
}

service!(Wire, |self, call| {
    match self {
        Self::Grpc(connection) => grpc::unary(connection.clone(), call.request, call.timeout.duration),
        #[cfg(feature = "testing")]
        Self::InMemory(driver) => return super::in_memory::call(driver, &call.request),
    }
});

/// Removes the request's secrets from text that the driver wrote: as they are, quoted, or in base64.
fn scrub(mut text: String, secrets: &[String]) -> String {
    /// Shorter values, such as `1` or `on`, occur in any text by chance.
    const SHORTEST: usize = 4;
    let mut forms = Vec::new();
    for secret in secrets.iter().filter(|secret| secret.trim().len() >= SHORTEST) {
        let quoted = serde_json::Value::from(secret.trim()).to_string();
        forms.push(base64::engine::general_purpose::STANDARD_NO_PAD.encode(secret));
        forms.extend(quoted.get(1..quoted.len() - 1).map(str::to_owned));
        forms.push(secret.trim().to_owned());
    }
    // One secret may be the start of another.
    forms.sort_by_key(|form| std::cmp::Reverse(form.len()));
    for form in forms {
        text = text.replace(&form, STRIPPED);
    }
    text
}

fn cap(reply: String, limit: Limit) -> String {
    match limit.0 {
        Some(limit) if reply.len() > limit.get() => {
            format!("{} [response body too large, log capped to {limit} chars]", text::prefix(&reply, limit.get()))
        }
        _ => reply,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_secrets_are_removed_in_every_form() {
        let secrets = ["pass", "password\n", "a\"b\nc", "on"].map(String::from);
        let text = r#"password, "a\"b\nc" and cGFzcw== fail on login"#;
        assert_eq!(scrub(text.into(), &secrets), r#"*, "*" and *== fail on login"#.replace('*', STRIPPED));
    }

    #[test]
    fn only_a_long_reply_is_capped() {
        let limit = Limit(std::num::NonZeroUsize::new(2));
        assert_eq!(cap("ab".into(), limit), "ab");
        assert_eq!(cap("aé".into(), limit), "a [response body too large, log capped to 2 chars]");
    }
}
