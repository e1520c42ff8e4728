//! The informer and `sync` against a mock server, on a paused clock.

use std::{convert::Infallible, sync::Arc, time::Duration};

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    join,
    task::JoinHandle,
    time::{Instant, sleep},
};

use super::{Informer, Status, Store};
use crate::cluster::{
    Kind, Object, ObjectMeta,
    api::{
        Api, Subresource,
        mock::{self, Server, Stream},
    },
};

const MOMENT: Duration = Duration::from_millis(1);

#[derive(Deserialize)]
struct Widget {
    metadata: ObjectMeta,
    size: u8,
}
crate::object!(Widget, Kind::cluster_scoped("example.test/v1", "Widget", "widgets"));

fn widget(name: &str, version: u64, size: impl Into<Value>) -> Value {
    json!({"metadata": {"name": name, "resourceVersion": version.to_string()}, "size": size.into()})
}

fn whole(version: u64, items: &[Value]) -> Value {
    json!({"metadata": {"resourceVersion": version.to_string()}, "items": items})
}

/// The first page of a kind that is too large for a probe.
fn first_page(version: u64) -> Value {
    let metadata = json!({"resourceVersion": version.to_string(), "continue": "more", "remainingItemCount": 9000});
    json!({"metadata": metadata, "items": []})
}

struct Fixture {
    informer: Informer<Widget>,
    store: Arc<Store<u8>>,
    running: JoinHandle<Infallible>,
    api: Api,
    server: Server,
}

impl Fixture {
    fn new(informer: Informer<Widget>) -> Self {
        let (api, server) = mock::pair();
        let store = Arc::new(informer.subscribe(|widget| Some(widget.size)));
        let running = tokio::spawn(store.run_informer(&api, |_| {}));
        Self { informer, store, running, api, server }
    }

    /// A store that has listed the widget `a` at version 10, and its open watch.
    async fn watching() -> (Self, Stream) {
        let mut this = Self::new(Informer::all());
        let watch = this.answer_list(10, &[widget("a", 10, 1)]).await;
        (this, watch)
    }

    async fn answer_list(&mut self, version: u64, items: &[Value]) -> Stream {
        self.server.expect("limit=10000").await.reply(&whole(version, items));
        self.expect_watch(version).await
    }

    async fn expect_watch(&mut self, since: u64) -> Stream {
        let request = self.server.expect("watch=true").await;
        assert!(request.line.contains(&format!("resourceVersion={since}")), "{}", request.line);
        request.stream()
    }

    /// Starts a sync that reads the widget `name`.
    fn sync(&self, name: &'static str) -> JoinHandle<Result<Option<u8>, String>> {
        let store = self.store.clone();
        tokio::spawn(async move { store.sync(|it| it.get(name)).await.map(|it| *it).map_err(|it| it.to_string()) })
    }

    /// Starts a second store on the same informer, which keeps the names of the widgets that are larger than 1.
    fn add_large_widgets(&self) -> Arc<Store<String>> {
        let store = self.informer.subscribe(|widget| (widget.size > 1).then_some(widget.metadata.name));
        tokio::spawn(store.run_informer(&self.api, |_| {}));
        Arc::new(store)
    }

    async fn assert_quiet_for(&mut self, time: Duration) {
        assert_eq!(self.server.next_within(time).await.map(|request| request.line), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_small_kind_is_read_whole_although_its_watch_is_stalled() {
    let (mut it, stalled) = Fixture::watching().await;
    let syncs = [it.sync("b"), it.sync("a")];
    it.server.expect("limit=500").await.reply(&whole(20, &[widget("b", 15, 2)]));
    assert_eq!(futures_util::future::try_join_all(syncs).await.unwrap(), [Ok(Some(2)), Ok(None)]);
    stalled.send("MODIFIED", &widget("a", 11, 7));
    it.assert_quiet_for(Duration::from_mins(2)).await;
    assert_eq!(it.store.get("a"), None, "the late event is older than the list");
}

#[tokio::test(start_paused = true)]
async fn a_list_that_began_before_the_call_proves_nothing_to_it() {
    let (mut it, _watch) = Fixture::watching().await;
    let early = it.sync("b");
    let probe = it.server.expect("limit=500").await;
    let late = it.sync("b");
    sleep(MOMENT).await;
    probe.reply(&whole(20, &[]));
    it.server.expect("limit=500").await.reply(&whole(21, &[widget("b", 21, 2)]));
    assert_eq!((early.await.unwrap(), late.await.unwrap()), (Ok(None), Ok(Some(2))));
}

#[tokio::test(start_paused = true)]
async fn a_list_from_the_cache_proves_nothing() {
    let mut it = Fixture::new(Informer::all().starting_from_cache());
    let sync = it.sync("a");
    it.server.expect("resourceVersion=0").await.reply(&whole(5, &[]));
    let requests = [it.server.expect("widgets").await, it.server.expect("widgets").await];
    let (probes, _watches): (Vec<_>, Vec<_>) = requests.into_iter().partition(|it| it.line.contains("limit=500"));
    probes.into_iter().for_each(|probe| probe.reply(&whole(9, &[widget("a", 9, 1)])));
    assert_eq!(sync.await.unwrap(), Ok(Some(1)));
}

#[tokio::test(start_paused = true)]
async fn a_large_kind_is_proved_by_its_watch_or_a_bookmark_or_a_list() {
    let (mut it, watch) = Fixture::watching().await;
    let sync = it.sync("b");
    it.server.expect("limit=500").await.reply(&first_page(20));
    watch.send("ADDED", &widget("b", 20, 2));
    assert_eq!(sync.await.unwrap(), Ok(Some(2)));

    let sync = it.sync("c");
    it.server.expect("limit=1").await.reply(&first_page(30));
    let short = it.expect_watch(20).await;
    short.send("ADDED", &widget("c", 25, 3));
    short.send("BOOKMARK", &json!({"metadata": {"resourceVersion": "30"}}));
    assert_eq!(sync.await.unwrap(), Ok(Some(3)));

    let sync = it.sync("d");
    it.server.expect("limit=1").await.reply(&first_page(40));
    let _silent = it.server.expect("timeoutSeconds=3").await.stream();
    it.answer_list(41, &[widget("d", 35, 4)]).await;
    assert_eq!(sync.await.unwrap(), Ok(Some(4)));
}

#[tokio::test(start_paused = true)]
async fn a_sync_waits_for_every_deletion_of_its_version() {
    let mut it = Fixture::new(Informer::all());
    let watch = it.answer_list(10, &[widget("a", 9, 1), widget("b", 10, 1)]).await;
    watch.send("DELETED", &widget("a", 20, 1));
    let sync = it.sync("b");
    it.server.expect("limit=500").await.reply(&first_page(20));
    let short = it.expect_watch(10).await;
    ["a", "b"].into_iter().for_each(|name| short.send("DELETED", &widget(name, 20, 1)));
    short.send("BOOKMARK", &json!({"metadata": {"resourceVersion": "20"}}));
    assert_eq!(sync.await.unwrap(), Ok(None));
}

#[tokio::test(start_paused = true)]
async fn a_lower_version_of_the_kind_leads_to_a_list() {
    let (mut it, _watch) = Fixture::watching().await;
    let sync = it.sync("a");
    it.server.expect("limit=500").await.reply(&first_page(4));
    it.answer_list(4, &[widget("a", 3, 9)]).await;
    assert_eq!(sync.await.unwrap(), Ok(Some(9)));
}

#[tokio::test(start_paused = true)]
async fn a_lower_version_of_one_object_is_believed_and_leads_to_a_list() {
    let (mut it, _watch) = Fixture::watching().await;
    let key = "a".into();
    let answer = async { it.server.expect("widgets/a").await.reply(&widget("a", 3, 9)) };
    let (fetched, ()) = join!(it.store.fetch::<Widget>(&it.api, &key), answer);
    assert_eq!((fetched.unwrap().unwrap().size, it.store.get("a")), (9, Some(9)));
    it.answer_list(4, &[]).await;
    assert_eq!(it.store.get("a"), None);
}

#[tokio::test(start_paused = true)]
async fn after_a_broken_watch_a_large_kind_is_listed_only_for_a_sync() {
    let (mut it, watch) = Fixture::watching().await;
    drop(watch);
    it.server.expect("limit=500").await.reply(&first_page(20));
    let _watch = it.expect_watch(10).await;
    it.assert_quiet_for(Duration::from_mins(2)).await;
    let sync = it.sync("a");
    it.server.expect("limit=1").await.reply(&first_page(21));
    it.answer_list(21, &[]).await;
    assert_eq!(sync.await.unwrap(), Ok(None));
}

#[tokio::test(start_paused = true)]
async fn a_watch_without_bookmarks_is_only_renewed_at_its_timeout() {
    let mut it = Fixture::new(Informer::all());
    it.server.expect("limit=10000").await.reply(&whole(10, &[]));
    let request = it.server.expect("watch=true").await;
    let (_, rest) = request.line.split_once("timeoutSeconds=").unwrap();
    let timeout = Duration::from_secs(rest.split('&').next().unwrap().parse().unwrap());
    let silent = request.stream();
    it.assert_quiet_for(timeout).await;
    drop(silent);
    let _renewed = it.expect_watch(10).await;
    it.assert_quiet_for(Duration::from_mins(2)).await;
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_outlasts_its_timeout_counts_as_broken() {
    let (mut it, _dead) = Fixture::watching().await;
    it.server.expect("limit=500").await.reply(&first_page(4));
    it.answer_list(4, &[]).await;
    assert_eq!(it.store.get("a"), None);
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_breaks_during_a_sync_proves_nothing() {
    let (mut it, watch) = Fixture::watching().await;
    let sync = it.sync("b");
    it.server.expect("limit=500").await.reply(&first_page(20));
    let short = it.expect_watch(10).await;
    drop(watch);
    let _reopened = it.expect_watch(10).await;
    // etcd was restored, and `b` was made at a version that the store had passed before.
    short.send("BOOKMARK", &json!({"metadata": {"resourceVersion": "20"}}));
    it.answer_list(20, &[widget("b", 7, 2)]).await;
    assert_eq!(sync.await.unwrap(), Ok(Some(2)));
}

#[tokio::test(start_paused = true)]
async fn lists_are_spaced_by_their_duration_up_to_a_minute_while_every_watch_fails() {
    for code in [403, 410, 500, 504] {
        let mut it = Fixture::new(Informer::all());
        let mut list = it.server.expect("limit=10000").await;
        for (duration, spacing) in [(10, 40), (50, 60)] {
            sleep(Duration::from_secs(duration)).await;
            list.reply(&whole(10, &[]));
            let answered = Instant::now();
            it.server.expect("watch=true").await.fail(code, "no");
            list = it.server.expect("limit=10000").await;
            assert_eq!(answered.elapsed().as_secs(), spacing, "{code}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_object_that_does_not_decode_is_not_forgotten_when_it_is_read_during_a_list() {
    let (mut it, key, huge) = (Fixture::new(Informer::all()), "a".into(), widget("a", 5, "huge"));
    let mut page = first_page(10);
    page["items"] = json!([huge]);
    it.server.expect("limit=10000").await.reply(&page);
    let last_page = it.server.expect("continue=more").await;
    let answer = async { it.server.expect("widgets/a").await.reply(&huge) };
    join!(it.store.refresh(&it.api, &key), answer).0.unwrap();
    last_page.reply(&whole(10, &[]));
    let _watch = it.expect_watch(10).await;
    let sync = it.sync("a");
    it.server.expect("limit=500").await.reply(&first_page(10));
    assert!(sync.await.unwrap().unwrap_err().starts_with("the Widget a does not decode"));
}

#[tokio::test(start_paused = true)]
async fn a_not_found_during_the_list_after_a_restore_does_not_hide_a_new_object_of_that_name() {
    let ((mut it, watch), key) = (Fixture::watching().await, "a".into());
    watch.send("ERROR", &json!({"code": 504, "message": "Too large resource version"}));
    let list = it.server.expect("limit=10000").await;
    let details = json!({"name": "a", "group": "example.test", "kind": "widgets"});
    let not_found = json!({"reason": "NotFound", "message": "m", "details": details}).to_string();
    let answer = async { it.server.expect("widgets/a").await.reply_with(404, &[], &not_found) };
    join!(it.store.refresh(&it.api, &key), answer).0.unwrap();
    assert_eq!(it.store.get("a"), None);
    list.reply(&whole(4, &[]));
    let watch = it.expect_watch(4).await;
    watch.send("ADDED", &widget("a", 6, 2));
    watch.send("ADDED", &widget("b", 20, 3));
    let sync = it.sync("a");
    it.server.expect("limit=500").await.reply(&first_page(20));
    assert_eq!(sync.await.unwrap(), Ok(Some(2)));
}

#[tokio::test(start_paused = true)]
async fn a_deleted_object_keeps_its_record_while_it_has_a_finalizer_or_a_grace_period() {
    for (finalizers, seconds, expected) in [(json!(["f"]), 0, Some(2)), (json!([]), 30, Some(2)), (json!([]), 0, None)]
    {
        let ((mut it, _watch), key, mut deleted) = (Fixture::watching().await, "a".into(), widget("a", 11, 2));
        deleted["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
        deleted["metadata"]["deletionGracePeriodSeconds"] = json!(seconds);
        deleted["metadata"]["finalizers"] = finalizers;
        let answer = async { it.server.expect("widgets/a").await.reply(&deleted) };
        join!(it.store.refresh(&it.api, &key), answer).0.unwrap();
        assert_eq!(it.store.get("a"), expected, "{deleted}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_expired_version_or_a_garbled_event_leads_to_a_list() {
    for line in ["{\"type\":\"ERROR\",\"object\":{\"code\":410,\"message\":\"too old\"}}\n", "{]\n"] {
        let (mut it, watch) = Fixture::watching().await;
        watch.send_bytes(line);
        it.answer_list(20, &[widget("b", 20, 2)]).await;
        assert_eq!((it.store.get("a"), it.store.get("b")), (None, Some(2)));
    }
}

#[tokio::test(start_paused = true)]
async fn an_object_that_does_not_decode_fails_each_sync_and_stops_no_other_record() {
    let (mut it, watch) = Fixture::watching().await;
    let mut recoveries = it.store.recoveries();
    let items = [widget("a", 11, "huge"), widget("b", 12, 2)];
    items.iter().for_each(|item| watch.send("MODIFIED", item));
    let sync = it.sync("a");
    it.server.expect("limit=500").await.reply(&whole(12, &items));
    assert!(sync.await.unwrap().unwrap_err().starts_with("the Widget a does not decode"));
    assert_eq!((it.store.get("b"), recoveries.has_changed().unwrap()), (Some(2), false));
    watch.send("DELETED", &widget("a", 13, "huge"));
    recoveries.changed().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_failed_list_fails_each_sync_until_the_informer_recovers() {
    let (mut it, _watch) = Fixture::watching().await;
    let (sync, mut recoveries) = (it.sync("a"), it.store.recoveries());
    it.server.expect("limit=500").await.fail(403, "denied");
    assert_eq!(sync.await.unwrap(), Err("cannot list widgets: denied".into()));
    assert_eq!(it.store.status(), Status::Forbidden);
    it.server.expect("limit=500").await.reply(&whole(11, &[]));
    recoveries.changed().await.unwrap();
    assert_eq!(it.store.status(), Status::Ready);
}

#[tokio::test(start_paused = true)]
async fn a_kind_that_cannot_be_watched_is_polled() {
    let mut it = Fixture::new(Informer::all());
    for version in 1..4 {
        it.server.expect("limit=10000").await.reply(&whole(version, &[widget("a", version, version)]));
        it.server.expect("watch=true").await.fail(403, "denied");
        assert_eq!(it.store.get("a").map(u64::from), Some(version));
    }
}

#[tokio::test(start_paused = true)]
async fn a_conflict_is_retried_on_the_object_as_it_now_stands() {
    let (mut it, _watch) = Fixture::watching().await;
    let key = "a".into();
    let write = it.store.patch_with_retry(&it.api, &key, Subresource::Status, |size| Some(json!({"size": size + 1})));
    let answer = async {
        it.server.expect("PATCH /apis/example.test/v1/widgets/a/status").await.fail(409, "conflict");
        it.server.expect("GET").await.reply(&widget("a", 11, 5));
        let retry = it.server.expect("PATCH").await;
        assert_eq!(retry.body, json!({"metadata": {"resourceVersion": "11"}, "size": 6}));
        retry.reply(&widget("a", 12, 6));
    };
    assert!(join!(write, answer).0.unwrap());
    assert_eq!(it.store.get("a"), Some(6));
}

/// Starts a sync that reads all names.
fn sync_names(store: &Arc<Store<String>>) -> JoinHandle<Vec<String>> {
    let store = store.clone();
    tokio::spawn(async move {
        let mut names = store.sync(|it| it.collect(|_, name| Some(name.clone()))).await.unwrap().to_vec();
        names.sort();
        names
    })
}

#[tokio::test(start_paused = true)]
async fn two_stores_share_one_list_one_watch_and_each_proof() {
    let mut it = Fixture::new(Informer::all());
    let large = it.add_large_widgets();
    let watch = it.answer_list(10, &[widget("a", 9, 1), widget("b", 10, 2)]).await;
    watch.send("MODIFIED", &widget("a", 11, 3));
    watch.send("DELETED", &widget("b", 12, 2));
    it.assert_quiet_for(Duration::from_mins(1)).await;
    assert_eq!((it.store.get("a"), it.store.get("b")), (Some(3), None));
    assert_eq!((large.get("a"), large.get("b")), (Some("a".into()), None));

    let size = it.sync("c");
    let names = sync_names(&large);
    it.server.expect("limit=500").await.reply(&whole(20, &[widget("c", 15, 1), widget("d", 16, 4)]));
    assert_eq!((size.await.unwrap(), names.await.unwrap()), (Ok(Some(1)), vec!["d".into()]));

    let size = it.sync("e");
    let names = sync_names(&large);
    it.server.expect("limit=500").await.reply(&first_page(30));
    watch.send("ADDED", &widget("e", 30, 5));
    assert_eq!((size.await.unwrap(), names.await.unwrap()), (Ok(Some(5)), vec!["d".into(), "e".into()]));
    it.assert_quiet_for(Duration::from_mins(1)).await;
}

#[tokio::test(start_paused = true)]
async fn a_store_that_joins_during_a_list_is_proved_only_by_a_list_of_its_own() {
    let mut it = Fixture::new(Informer::all());
    let mut page = first_page(10);
    page["items"] = json!([widget("a", 9, 2)]);
    it.server.expect("limit=10000").await.reply(&page);
    let last_page = it.server.expect("continue=more").await;
    let large = it.add_large_widgets();
    let names = sync_names(&large);
    sleep(MOMENT).await;
    last_page.reply(&whole(10, &[widget("b", 10, 2)]));
    let _watch = it.expect_watch(10).await;
    let list = it.server.expect("limit=10000").await;
    assert_eq!((it.store.status(), large.status(), names.is_finished()), (Status::Ready, Status::Loading, false));
    list.reply(&whole(10, &[widget("a", 9, 2), widget("b", 10, 2)]));
    assert_eq!(names.await.unwrap(), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_store_stays_current_when_the_one_that_sent_the_requests_ends() {
    let mut it = Fixture::new(Informer::all().starting_from_cache());
    let large = it.add_large_widgets();
    it.server.expect("resourceVersion=0").await.reply(&whole(10, &[widget("a", 10, 2)]));
    let _watch = it.expect_watch(10).await;
    it.running.abort();
    let _watch = it.answer_list(20, &[widget("b", 20, 2)]).await;
    assert_eq!((large.get("b"), it.store.get("b")), (Some("b".into()), None));
}

#[tokio::test(start_paused = true)]
async fn a_reply_to_one_store_shows_a_restore_of_etcd_for_all() {
    let mut it = Fixture::new(Informer::all());
    let large = it.add_large_widgets();
    let _watch = it.answer_list(10, &[widget("a", 10, 2)]).await;
    let key = "b".into();
    let answer = async { it.server.expect("widgets/b").await.reply(&widget("b", 50, 2)) };
    join!(large.refresh(&it.api, &key), answer).0.unwrap();
    let sync = it.sync("a");
    it.server.expect("limit=500").await.reply(&first_page(10));
    it.answer_list(10, &[]).await;
    assert_eq!((sync.await.unwrap(), large.get("b")), (Ok(None), None));
}

#[tokio::test(start_paused = true)]
async fn an_informer_moves_to_the_version_that_is_served() {
    let beta = Kind { api_version: "example.test/v1beta1", ..Widget::KIND };
    let mut it = Fixture::new(Informer::all().served_as(&[Widget::KIND, beta]));
    let widgets = json!({"name": "widgets", "singularName": "", "namespaced": false, "kind": "Widget", "verbs": []});
    let discovery = |version: &str, resources: Value| json!({"groupVersion": version, "resources": resources});
    it.server.expect("GET /apis/example.test/v1").await.reply(&discovery("example.test/v1", json!([])));
    it.server.expect("GET /apis/example.test/v1beta1").await.reply(&discovery(beta.api_version, json!([widgets])));
    it.server.expect("/v1beta1/widgets?limit").await.reply(&whole(10, &[widget("a", 10, 1)]));
    it.server.expect("/v1beta1/widgets?watch").await.fail(404, "gone");
    assert_eq!(it.store.kind(), beta);

    it.server.expect("/v1beta1/widgets?limit").await.fail(404, "gone");
    it.server.expect("GET /apis/example.test/v1").await.reply(&discovery("example.test/v1", json!([widgets])));
    it.server.expect("/v1/widgets?limit").await.reply(&whole(20, &[widget("a", 20, 2)]));
    let _watch = it.expect_watch(20).await;
    assert_eq!((it.store.kind(), it.store.get("a")), (Widget::KIND, Some(2)));
}
