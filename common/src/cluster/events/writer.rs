//! Writes one occurrence: as a new Event, or as a higher count on the Event that it repeats.

use std::time::Duration;

use k8s_openapi::{
    api::core::v1::{Event, EventSource},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use serde_json::json;

use super::{correlator::Series, occurrence::Occurrence};
use crate::{
    cluster::{
        Key, Kind,
        api::{Api, ApiError, Patch, Subresource},
    },
    text,
};

const TRIES: u32 = 12;
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// As in client-go, only an Event that got no answer is tried again.
pub async fn deliver(api: &Api, occurrence: &Occurrence, series: Series) {
    for attempt in 1..=TRIES {
        match write(api, occurrence, series).await {
            Ok(()) => return,
            Err(ApiError::Unreachable(_)) if attempt < TRIES => {}
            Err(error) => {
                let Occurrence { object, reason, .. } = occurrence;
                return tracing::debug!(object = %object.key, reason, err = %error, "Dropping an event");
            }
        }
        tokio::time::sleep(RETRY_INTERVAL.mul_f64(fastrand::f64())).await;
    }
}

async fn write(api: &Api, occurrence: &Occurrence, series: Series) -> Result<(), ApiError> {
    let Occurrence { component, object, severity, reason, message, time } = occurrence;
    let namespace = if object.kind.namespaced { object.key.namespace() } else { "default" };
    // The suffix must fit within a name's 253 characters.
    let stem = text::prefix(object.key.name(), 236).trim_end_matches(['.', '-']);
    let name = format!("{stem}.{:x}", series.first.as_nanosecond());
    let prefix = if series.combined { "(combined from similar events): " } else { "" };
    let event = Event {
        metadata: ObjectMeta { name: Some(name.clone()), ..Default::default() },
        involved_object: object.into(),
        type_: Some(severity.as_str().into()),
        reason: Some((*reason).into()),
        message: Some(format!("{prefix}{message}")),
        count: Some(series.count),
        first_timestamp: Some(Time(series.first)),
        last_timestamp: Some(Time(*time)),
        source: Some(EventSource { component: Some(component.to_string()), host: None }),
        reporting_component: Some(component.to_string()),
        ..Default::default()
    };
    if series.count > 1 {
        let repeat = json!({"count": event.count, "lastTimestamp": event.last_timestamp, "message": event.message});
        let (key, repeat) = (Key::new(namespace, &name), Patch::Strategic(repeat));
        if api.patch(Kind::of::<Event>(), &key, Subresource::None, &repeat).await?.is_some() {
            return Ok(());
        }
    }
    api.create(namespace, &event).await.map(drop)
}
