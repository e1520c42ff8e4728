//! Tells an API server that is away or starting from one that means what it says.

use std::time::Duration;

use http::StatusCode;
use tokio::time::{sleep, timeout};

use super::{Api, MAX_ATTEMPTS, permissions::Rule, read, request::Request};

const PAUSE: Duration = Duration::from_millis(500);
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// A server that never says that it is ready must not hold a refusal back for ever.
const START_LIMIT: Duration = Duration::from_secs(30);

impl Api {
    /// Whether the API server is there, and has loaded its roles. A gateway that does not know the path counts as ready.
    pub async fn is_ready(&self) -> bool {
        let ask = async {
            match self.send(&Request::readiness()).await {
                Ok(body) => read(body).await.is_ok(),
                Err(failure) => failure.error.code() == Some(StatusCode::NOT_FOUND),
            }
        };
        timeout(ANSWER_LIMIT, Box::pin(ask)).await.unwrap_or(false)
    }

    /// Reports the rule as missing, or else returns when it is time to ask again. A starting API server refuses
    /// everything, and that must not turn a feature off.
    pub(super) async fn believes_refusal(&self, rule: &Rule, refusals: &mut u32) -> bool {
        *refusals += 1;
        match (self.permissions.is_missing(rule), *refusals) {
            (None | Some(false), 1) => {
                let started = async {
                    while !self.is_ready().await {
                        sleep(PAUSE).await;
                    }
                };
                let _ = timeout(START_LIMIT, started).await;
            }
            // Behind a load balancer, the server that is ready may not be the one that refused.
            (Some(false), ..MAX_ATTEMPTS) => sleep(PAUSE).await,
            _ => {
                self.permissions.refused(rule, self.consequence);
                return true;
            }
        }
        false
    }
}
