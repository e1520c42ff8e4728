//! What the scenarios about a faulty API server begin with.

use anyhow::bail;
use outrigger_e2e::driver::Call;

use crate::prelude::*;

pub const CAPACITY: &str = "/status/capacity/storage";
pub const CURRENT_CLASS: &str = "/status/currentVolumeAttributesClassName";
pub const NODE: &str = "node";

/// A claim that a running provisioner has given a volume, and its PV.
pub async fn provisioned(w: &World, name: &str) -> Result<(Object, Object)> {
    let claim = w.claim(name, json!({})).await?;
    let volume = w.bound(&claim).await?;
    Ok((claim, volume))
}

/// An attachment that a running attacher has attached to [`NODE`].
pub async fn attached(w: &World, name: &str, volume: &Object) -> Result<Object> {
    let attachment = w.attachment(name, volume, NODE).await?;
    attachment.until_field("/status/attached", true).await?;
    Ok(attachment)
}

/// Has a running resizer expand the claim.
pub async fn expand(claim: &Object, size: &str) -> Result<()> {
    claim.patch(sized(size)).await?;
    claim.until_field(CAPACITY, size).await.map(drop)
}

/// What makes a static PV one whose volume the provisioner deletes.
pub fn deletable(w: &World) -> Value {
    let annotations = json!({"pv.kubernetes.io/provisioned-by": w.driver_name()});
    merged(reclaim("Delete"), json!({"metadata": {"annotations": annotations, "finalizers": [PROVISIONER_FINALIZER]}}))
}

/// The metadata that the attacher writes before it publishes a volume on [`NODE`].
pub fn begun_by_attacher(w: &World) -> Value {
    let annotations = json!({"csi.alpha.kubernetes.io/node-id": format!("id-{NODE}")});
    json!({"metadata": {"finalizers": [attacher_finalizer(w)], "annotations": annotations}})
}

pub fn is_list(line: &str, resource: &str) -> bool {
    let (path, query) = line.split_once('?').unwrap_or((line, ""));
    path.starts_with("GET ") && path.ends_with(&format!("/{resource}")) && !query.starts_with("watch=true")
}

/// Waits for `outcome`, and fails as soon as the driver has had more than `allowed` calls of this kind.
pub async fn with_at_most<R: Call, T>(
    w: &World,
    allowed: usize,
    outcome: impl Future<Output = Result<T>>,
) -> Result<T> {
    let outcome = tokio::select! {
        Ok(_) = w.driver.call::<R>(allowed + 1) => None,
        outcome = outcome => Some(outcome?),
    };
    match outcome {
        Some(outcome) if w.driver.count::<R>() <= allowed => Ok(outcome),
        _ => bail!("the driver got call {} of {}", allowed + 1, R::PATH),
    }
}

/// The lines of the log that are warnings or errors.
pub fn warnings(sidecar: &Sidecar) -> Vec<String> {
    sidecar.log().lines().filter(|line| line.starts_with(['W', 'E'])).map(String::from).collect()
}

/// Gives the object `name` labels that do not decode, in every list and watch event of `resource`.
pub fn undecodable(resource: &'static str, name: String) -> impl FnMut(&str) -> Verdict {
    let spoil = move |object: &mut Value| {
        if object["metadata"]["name"] == name {
            object["metadata"]["labels"] = json!(7);
        }
    };
    let spoil_all = move |answer: &mut Value| match answer.get_mut("items").and_then(Value::as_array_mut) {
        Some(items) => items.iter_mut().for_each(&spoil),
        None => spoil(&mut answer["object"]),
    };
    move |line| {
        if line.contains(&format!("/{resource}?")) { Verdict::rewrite(spoil_all.clone()) } else { Verdict::Pass }
    }
}

/// In every answer, an object does not decode for as long as [`set_decodable`] says so.
pub fn undecodable_on_demand(_: &str) -> Verdict {
    fn spoil(answer: &mut Value) {
        if let Some(items) = answer.get_mut("items").and_then(Value::as_array_mut) {
            items.iter_mut().for_each(spoil);
        } else if let Some(object) = answer.get_mut("object") {
            spoil(object);
        } else if answer["metadata"]["labels"]["undecodable"].is_string() {
            answer["metadata"]["labels"] = json!(7);
        }
    }
    Verdict::rewrite(spoil)
}

pub async fn set_decodable(object: &Object, is_decodable: bool) -> Result<()> {
    object.patch(json!({"metadata": {"labels": {"undecodable": (!is_decodable).then_some("")}}})).await.map(drop)
}
