//! Says why a wait for a store does not end.

use std::time::Duration;

use super::Store;
use crate::cluster::{Version, api::ApiError};

/// A restart of the API server is usually over by then.
const GRACE: Duration = Duration::from_secs(10);

impl<R> Store<R> {
    /// Runs `wait`, which may need a list of this store. If it lasts while lists fail, `tell` hears the cause once.
    pub async fn explaining<T>(&self, wait: impl Future<Output = T>, tell: impl FnOnce(anyhow::Error)) -> T {
        let explain = async {
            tokio::time::sleep(GRACE).await;
            let failure = self.list_failure.subscribe().wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
            if let Some(failure) = failure {
                tell(anyhow::Error::new(failure).context(format!("waiting for a list of {}", self.kind.plural)));
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            done = wait => done,
            never = explain => never,
        }
    }

    pub(super) fn noted(&self, listed: Result<Version, ApiError>) -> Result<Version, ApiError> {
        self.list_failure.send_replace(listed.as_ref().err().cloned());
        listed
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;
    use crate::storage::Attachment;

    #[tokio::test(start_paused = true)]
    async fn only_a_long_wait_on_a_failing_list_is_explained() {
        let (failed, listed) = (Err(ApiError::Unreachable("reset".into())), Ok(Version(1)));
        let cause = "waiting for a list of volumeattachments: no answer from the API server: reset";
        let cases = [
            (vec![], GRACE * 3, None),
            (vec![&failed], GRACE / 2, None),
            (vec![&failed, &listed], GRACE / 2 + GRACE / 4, None),
            (vec![&failed], GRACE * 3, Some(cause)),
            (vec![&listed, &failed, &listed], GRACE * 3, Some(cause)),
        ];
        for (outcomes, each_lasts, expected) in cases {
            let (store, mut told) = (Store::new(|_: Attachment| Some(())), None);
            let wait = async {
                for &outcome in &outcomes {
                    drop(store.noted(outcome.clone()));
                    sleep(each_lasts).await;
                }
                sleep(each_lasts / 2).await;
            };
            store.explaining(wait, |error| told = Some(format!("{error:#}"))).await;
            assert_eq!(told.as_deref(), expected, "{outcomes:?}, {each_lasts:?}");
        }
    }
}
