//! The check that `csi-preflight` and `kubectl outrigger preflight` run. It only reads.

mod assess;
mod removed;
mod report;
mod survey;

use outrigger_common::cluster::api::{Api, Selector};

pub use crate::report::{Report, Verdict};
use crate::survey::{LISTS, Survey};

/// Tells whether the cluster's in-tree volumes will work once they are migrated to CSI.
pub async fn check(api: &Api) -> Report {
    let mut survey = Survey::default();
    for list in LISTS {
        if let Err(error) = api.list(list.kind, &Selector::default(), |object| survey.take(&list, object)).await {
            survey.missed(list.kind, &error);
        }
    }
    assess::assess(survey, jiff::Timestamp::now())
}
