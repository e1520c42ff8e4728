//! The client against a mock server, on a paused clock.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::{join, sync::mpsc, task::JoinSet, time::Instant};

use super::{Access, ApiError, MAX_OBJECT_BYTES, Patch, Permission, PermissionOwner, Selector, Subresource, mock};
use crate::{
    cluster::{
        Key, Kind, Object, ResourceVersion,
        queue::{Outcome, Queue},
    },
    retry::Backoff,
    storage::{VolumeAttachment, VolumeAttributesClass},
};

const WIDGET: Kind = Kind::namespaced("example.test/v1", "Widget", "widgets");
const RBAC_REFUSAL: &str = r#"volumeattachments.storage.k8s.io "a" is forbidden: User "u" cannot patch resource "volumeattachments/status" in API group "storage.k8s.io" at the cluster scope"#;

fn object(name: &str, version: u8) -> Value {
    json!({"metadata": {"name": name, "resourceVersion": version.to_string()}})
}

/// Patches the status of the VolumeAttachment `a`, and tells whether it exists.
async fn patch(api: &super::Api) -> Result<bool, ApiError> {
    let patch = Patch::Merge(json!({}));
    Ok(api.patch(VolumeAttachment::KIND, &"a".into(), Subresource::Status, &patch).await?.is_some())
}

async fn patch_answered(code: u16, body: &str) -> Result<bool, ApiError> {
    let (api, mut server) = mock::pair();
    join!(patch(&api), async { server.expect("PATCH").await.reply_with(code, &[], body) }).0
}

#[tokio::test(start_paused = true)]
async fn only_the_api_servers_status_for_that_object_means_gone() {
    let status = |name, group, kind| {
        json!({"reason": "NotFound", "message": "m", "details": {"name": name, "group": group, "kind": kind}})
            .to_string()
    };
    assert!(!patch_answered(404, &status("a", "storage.k8s.io", "volumeattachments")).await.unwrap());
    for body in [
        "404 page not found".to_owned(),
        json!({"reason": "NotFound", "message": "the server could not find it", "details": {}}).to_string(),
        status("b", "storage.k8s.io", "volumeattachments"),
        status("a", "", "configmaps"),
    ] {
        assert!(!patch_answered(404, &body).await.unwrap_err().is_not_found(), "{body}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_success_that_is_not_the_object_is_an_error() {
    assert!(patch_answered(200, &object("a", 1).to_string()).await.unwrap());
    for body in ["{}", "<html>", &object("b", 1).to_string()] {
        assert!(matches!(patch_answered(200, body).await, Err(ApiError::Undecodable(_))), "{body}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_admission_denial_is_no_missing_permission_whatever_it_says() {
    for message in [
        r#"volumeattachments.storage.k8s.io "a" is forbidden: ValidatingAdmissionPolicy 'p' denied request: you cannot"#,
        &format!(r#"volumeattachments "a" is forbidden: ValidatingAdmissionPolicy 'p' denied request: {RBAC_REFUSAL}"#),
        &format!(r#"admission webhook "w" denied the request: {RBAC_REFUSAL}"#),
    ] {
        let error = patch_answered(403, &json!({"message": message}).to_string()).await.unwrap_err();
        assert!(error.is_forbidden() && !error.lacks_permission() && error.to_string() == message);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tool_takes_a_refusal_as_it_comes() {
    assert!(patch_answered(403, &json!({"message": RBAC_REFUSAL}).to_string()).await.unwrap_err().lacks_permission());
}

/// A controller's client, whose permissions have an owner.
fn with_owner() -> (super::Api, mock::Server) {
    let (api, server) = mock::pair();
    let (api, owner) = PermissionOwner::new(&api, Vec::new(), "lease");
    tokio::spawn(owner.run());
    (api, server)
}

fn patch_permission() -> Permission {
    Permission::new("patch", VolumeAttachment::KIND).on_status()
}

async fn answer_review(server: &mut mock::Server, is_allowed: bool) {
    server.expect("selfsubjectaccessreviews").await.reply(&json!({"spec": {}, "status": {"allowed": is_allowed}}));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_counts_only_once_a_ready_api_server_repeats_it_in_a_review() {
    let (api, mut server) = with_owner();
    let (outcome, ()) = join!(patch(&api), async {
        for (readiness, review) in [(500, None), (200, Some(true)), (200, Some(false))] {
            server.expect("PATCH").await.fail(403, RBAC_REFUSAL);
            assert_eq!(api.is_granted(&patch_permission()), None);
            server.expect("GET /readyz").await.reply_with(readiness, &[], "");
            if let Some(is_allowed) = review {
                answer_review(&mut server, is_allowed).await;
            }
        }
    });
    assert!(outcome.unwrap_err().lacks_permission());
    assert_eq!(api.is_granted(&patch_permission()), Some(false));
}

#[tokio::test(start_paused = true)]
async fn refusals_share_one_confirmation_and_a_grant_is_noticed_without_a_request() {
    let (api, mut server) = with_owner();
    let (first, second, ()) = join!(patch(&api), patch(&api), async {
        for request in [server.expect("PATCH").await, server.expect("PATCH").await] {
            request.fail(403, RBAC_REFUSAL);
        }
        server.expect("GET /readyz").await.reply_with(200, &[], "");
        answer_review(&mut server, false).await;
    });
    let (later, ()) = join!(patch(&api), async { server.expect("PATCH").await.fail(403, RBAC_REFUSAL) });
    assert!([first, second, later].into_iter().all(|outcome| outcome.unwrap_err().lacks_permission()));

    answer_review(&mut server, false).await;
    answer_review(&mut server, true).await;
    api.until_granted(&patch_permission()).await;
    assert!(api.may(&Access::from(patch_permission())).await.unwrap());
    assert!(server.next_within(Duration::from_hours(1)).await.is_none());
}

#[tokio::test(start_paused = true)]
async fn an_api_server_that_is_never_ready_holds_a_refusal_back_for_half_a_minute() {
    let (api, mut server) = with_owner();
    let started = Instant::now();
    let refuse = async {
        loop {
            server.expect("PATCH").await.fail(403, RBAC_REFUSAL);
            server.expect("GET /readyz").await.reply_with(500, &[], "");
        }
    };
    let outcome = tokio::select! {
        outcome = patch(&api) => outcome,
        never = refuse => never,
    };
    assert!(outcome.unwrap_err().lacks_permission());
    assert_eq!(started.elapsed().as_secs(), 30);
}

#[tokio::test(start_paused = true)]
async fn a_request_is_sent_again_after_the_pause_that_a_429_asks_for() {
    let ((api, mut server), started) = (mock::pair(), Instant::now());
    let (outcome, ()) = join!(patch(&api), async {
        server.expect("PATCH").await.reply_with(429, &[("retry-after", "7")], "");
        server.expect("PATCH").await.reply_with(429, &[], "");
        server.expect("PATCH").await.reply(&object("a", 1));
    });
    assert_eq!((outcome.unwrap(), started.elapsed().as_secs()), (true, 8));
}

#[tokio::test(start_paused = true)]
async fn a_429_for_an_event_or_a_watch_holds_up_no_other_request() {
    let ((api, mut server), started) = (mock::pair(), Instant::now());
    let (events, watches) = (api.in_background(), api.clone());
    tokio::spawn(async move { patch(&events).await });
    server.expect("PATCH").await.reply_with(429, &[("retry-after", "60")], "");
    tokio::spawn(async move { watches.watch(WIDGET, &Selector::default(), ResourceVersion(0), 9).await.map(drop) });
    server.expect("watch=true").await.reply_with(429, &[("retry-after", "60")], "");
    assert!(server.next_within(Duration::from_secs(1)).await.is_none());
    let (outcome, ()) = join!(patch(&api), async { server.expect("PATCH").await.reply(&object("a", 1)) });
    assert_eq!((outcome.unwrap(), started.elapsed().as_secs()), (true, 1));
}

/// Runs a queue whose reconciles each read the Widget of their key, but for the key `other`. Gives the keys that succeed.
fn reading_widgets(api: &super::Api, workers: usize) -> (Arc<Queue>, mpsc::UnboundedReceiver<Key>) {
    let never = Duration::from_hours(9);
    let queue = Queue::new("q", "test", workers, Backoff { start: never, max: never });
    let (succeeded, successes) = mpsc::unbounded_channel();
    let api = api.clone();
    let reconcile = move |key: Key| {
        let api = api.clone();
        let succeeded = succeeded.clone();
        async move {
            if key.as_str() != "other" && api.get_raw(WIDGET, &key).await.is_err() {
                return Outcome::Retry;
            }
            succeeded.send(key).unwrap();
            Outcome::Idle
        }
    };
    let running = queue.clone();
    tokio::spawn(async move { running.dispatch(&mut JoinSet::new(), &reconcile).await });
    (queue, successes)
}

#[tokio::test(start_paused = true)]
async fn workers_that_are_held_up_give_way_to_other_keys_and_return_with_the_first_answer() {
    let (api, mut server) = mock::pair();
    let (queue, mut successes) = reading_widgets(&api, 4);
    let started = Instant::now();
    (0..100).for_each(|number| queue.enqueue(&Key::new("ns", &number.to_string())));
    queue.enqueue(&"other".into());
    assert_eq!((successes.recv().await.unwrap().as_str(), started.elapsed().as_secs()), ("other", 5));

    while let Some(request) = server.next_within(Duration::from_secs(1)).await {
        let name = request.line.rsplit('/').next().unwrap().to_owned();
        request.reply(&object(&name, 1));
    }
    assert_eq!(successes.len(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_slow_resource_fails_nothing_while_no_key_lacks_a_worker() {
    let (api, mut server) = mock::pair();
    let (queue, mut successes) = reading_widgets(&api, 1);
    queue.enqueue(&"ns/a".into());
    let request = server.expect("widgets/a").await;
    tokio::time::sleep(Duration::from_mins(1)).await;
    request.reply(&object("a", 1));
    assert!(server.next_within(Duration::from_secs(1)).await.is_none());
    assert_eq!(successes.try_recv().unwrap().as_str(), "ns/a");
}

#[tokio::test(start_paused = true)]
async fn a_request_without_an_answer_ends_and_is_not_sent_again() {
    let (api, mut server) = mock::pair();
    let (outcome, _unanswered) = join!(patch(&api), server.expect("PATCH"));
    assert!(matches!(outcome, Err(ApiError::Unreachable(_))));
    assert!(server.next_within(Duration::from_hours(1)).await.is_none());
}

#[tokio::test(start_paused = true)]
async fn an_edit_of_a_custom_resources_status_starts_afresh_after_a_conflict_and_keeps_unknown_fields() {
    let ((api, mut server), key) = (mock::pair(), "ns/a".into());
    let edit = api.edit(WIDGET, &key, Subresource::Status, |object| {
        object["status"] = json!("done");
        true
    });
    let (outcome, ()) = join!(edit, async {
        server.expect("GET").await.reply(&object("a", 1));
        server.expect("PUT").await.fail(409, "conflict");
        server.expect("GET").await.reply(&json!({"metadata": object("a", 2)["metadata"], "newer": 1}));
        let update = server.expect("PUT /apis/example.test/v1/namespaces/ns/widgets/a/status").await;
        assert_eq!(update.body, json!({"metadata": object("a", 2)["metadata"], "newer": 1, "status": "done"}));
        update.reply(&object("a", 3));
    });
    assert!(outcome.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_kind_is_unserved_only_if_the_list_of_groups_agrees() {
    for (versions, expected) in [(json!([]), Some(false)), (json!([{"groupVersion": "storage.k8s.io/v1"}]), None)] {
        let (api, mut server) = mock::pair();
        let (outcome, ()) = join!(api.serves(VolumeAttributesClass::KIND), async {
            server.expect("GET /apis/storage.k8s.io/v1").await.reply_with(404, &[], "404 page not found");
            server.expect("GET /apis").await.reply(&json!({"groups": [{"name": "g", "versions": versions}]}));
        });
        assert_eq!(outcome.ok(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn an_endless_object_or_list_is_refused() {
    let (api, mut server) = mock::pair();
    let (endless, all) = (format!(r#"{{"items": [{{"a": "{}"#, "x".repeat(MAX_OBJECT_BYTES + 1)), Selector::default());
    let (got, _open) = join!(patch(&api), async {
        let body = server.expect("PATCH").await.stream();
        body.send_bytes(&endless);
        body
    });
    let (listed, ()) = join!(api.list(WIDGET, &all, |_| {}), async {
        server.expect("GET").await.reply_with(200, &[], &endless);
    });
    for error in [got.unwrap_err(), listed.unwrap_err()] {
        assert!(error.to_string().contains("larger than 32 MiB"), "{error}");
    }

    let (listed, ()) = join!(api.list(WIDGET, &all, |_| {}), async {
        for _ in 0..2 {
            server
                .expect("GET")
                .await
                .reply(&json!({"metadata": {"resourceVersion": "1", "continue": "again"}, "items": []}));
        }
    });
    assert!(listed.unwrap_err().to_string().contains("repeats a continue token"));
}

#[tokio::test(start_paused = true)]
async fn a_create_succeeds_only_if_the_reply_is_a_stored_object() {
    let (stored, sent) = (object("a", 1).to_string(), json!({"metadata": {"name": "a"}}));
    for body in [&stored, "{}", "<html>", &sent.to_string(), &object("", 1).to_string()] {
        let (api, mut server) = mock::pair();
        let answer = async { server.expect("POST").await.reply_with(201, &[], body) };
        assert_eq!(join!(api.create_as(WIDGET, "ns", &sent), answer).0.is_ok(), body == stored, "{body}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_without_items_is_not_an_empty_list() {
    let null_items = json!({"metadata": {"resourceVersion": "1"}, "items": null});
    for (body, is_list) in [(null_items, true), (object("a", 1), false)] {
        let ((api, mut server), all) = (mock::pair(), Selector::default());
        let answer = async { server.expect("GET").await.reply(&body) };
        assert_eq!(join!(api.list(WIDGET, &all, |_| {}), answer).0.is_ok(), is_list, "{body}");
    }
}
