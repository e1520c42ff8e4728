//! Tells an API server that is away or starting from one that means what it says.

use std::time::Duration;

use http::StatusCode;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Api, MAX_ATTEMPTS, Selection,
    permissions::{Rule, Standing},
    read,
    request::Request,
};
use crate::cluster::Kind;

const PAUSE: Duration = Duration::from_millis(500);
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// A server that never says that it is ready must not hold a refusal back for ever.
const START_LIMIT: Duration = Duration::from_secs(30);

/// The refusals of one request so far.
#[derive(Default)]
pub(super) struct Doubt {
    since: Option<Instant>,
    /// How many times in a row it has been sent again to a ready server.
    repeats: u32,
}

impl Api {
    /// Whether the API server is at work: it says so, or it lists `kind` although one of its checks fails.
    pub async fn is_serving(&self, kind: Kind) -> bool {
        let list = Request::collection("list", kind, &Selection::default(), &[("limit", "1")]);
        let Ok(list) = list else { return false };
        self.answers(&Request::readiness()).await || self.answers(&list).await
    }

    /// A gateway that does not know the path counts as an answer.
    async fn answers(&self, request: &Request) -> bool {
        let ask = async {
            match self.send(request).await {
                Ok(body) => read(body).await.is_ok(),
                Err(failure) => failure.error.code() == Some(StatusCode::NOT_FOUND),
            }
        };
        timeout(ANSWER_LIMIT, Box::pin(ask)).await.unwrap_or(false)
    }

    /// Reports the rule as missing, or else returns when it is time to ask again. A starting API server refuses
    /// everything, and that must not turn a feature off.
    pub(super) async fn believes_refusal(&self, rule: &Rule, doubt: &mut Doubt) -> bool {
        let needed = match self.permissions.standing(rule) {
            Standing::Refused => 0,
            Standing::Untried => 1,
            // Behind a load balancer, the server that is ready may not be the one that refused.
            Standing::Allowed => MAX_ATTEMPTS - 1,
        };
        if doubt.repeats >= needed || doubt.since.get_or_insert_with(Instant::now).elapsed() > START_LIMIT {
            self.permissions.refused(rule, self.consequence);
            return true;
        }
        doubt.repeats = if self.answers(&Request::readiness()).await { doubt.repeats + 1 } else { 0 };
        if doubt.repeats != 1 {
            sleep(PAUSE).await;
        }
        false
    }
}
