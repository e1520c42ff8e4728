//! Finds the object that is to own the capacity objects, so that they go when the driver does.

use std::time::Duration;

use anyhow::Context;
use outrigger_common::cluster::{
    Key,
    api::{Api, ApiError},
};
use serde_json::{Value, json};

const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Follows `level` controller references up from the pod. It waits out an API server that is away or forbids.
pub async fn find(api: &Api, namespace: &str, pod: &str, level: i32) -> anyhow::Result<Value> {
    let api = api.if_forbidden("no capacity is published, because its owner cannot be found");
    loop {
        match climb(&api, namespace, pod, level).await {
            Err(error) if error.is::<ApiError>() => {
                tracing::debug!(err = %error, "Cannot find the capacity objects' owner yet");
            }
            outcome => {
                return outcome
                    .with_context(|| format!("cannot find the owner {level} steps above the pod {namespace}/{pod}"));
            }
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

async fn climb(api: &Api, namespace: &str, pod: &str, level: i32) -> anyhow::Result<Value> {
    let mut owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod});
    if level == 0 {
        owner["uid"] = read(api, namespace, &owner).await?["metadata"]["uid"].clone();
    }
    for _ in 0..level {
        let object = read(api, namespace, &owner).await?;
        let controller =
            object["metadata"]["ownerReferences"].as_array().into_iter().flatten().find(|it| it["controller"] == true);
        owner =
            controller.with_context(|| format!("the {} {} has no controller", owner["kind"], owner["name"]))?.clone();
    }
    Ok(
        json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner["name"], "uid": owner["uid"], "controller": true}),
    )
}

async fn read(api: &Api, namespace: &str, reference: &Value) -> anyhow::Result<Value> {
    let [version, kind, name] =
        ["apiVersion", "kind", "name"].map(|field| reference[field].as_str().unwrap_or_default());
    let found = api.get_by_reference(version, kind, &Key::new(namespace, name)).await?;
    Ok(found.with_context(|| format!("the {kind} {name} does not exist"))?.decode()?)
}
