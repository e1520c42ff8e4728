//! Plays reconciles against one content, with the real reducer and the real patches.

use std::time::Duration;

use jiff::Timestamp;
use outrigger_common::{
    cluster::{StringMap, queue::Outcome},
    driver::{CallError, Code},
    retry::Backoff,
};
use outrigger_proto::csi;
use serde_json::{Value, from_value, json};

use super::{call::Purpose, *};
use crate::{content::Content, family::Family, objects::Scope};

/// The content's `creationTimestamp`.
const CREATED: i64 = 1_700_000_000;

/// One content, and all that surrounds it.
pub struct Case {
    pub object: Value,
    pub settings: Settings,
    pub class: Option<Class>,
    pub secret: Result<(), SecretFailure>,
    /// How long ago the content was made.
    pub age: i64,
    /// A merge patch that somebody else applies just before the step that has this word.
    pub meanwhile: Option<(&'static str, Value)>,
    /// The step that has this word gets no answer from the API server.
    pub outage: Option<&'static str>,
    pub group: GroupState,
    pub memory: Memory,
    pub calls: Vec<Call>,
    pub warnings: Vec<Warning>,
    family: Family,
}

impl Case {
    /// A bound, dynamic content that has its finalizer.
    pub fn new(family: Family) -> Self {
        let owner = json!({"namespace": "ns", "name": "snap", "uid": "ab-cd"});
        let metadata = json!({
            "name": "content",
            "uid": "uid",
            "resourceVersion": "1",
            "creationTimestamp": Timestamp::from_second(CREATED).unwrap(),
            "finalizers": [family.words().names.finalizer],
        });
        let mut spec = match family {
            Family::Snapshot => {
                json!({"source": {"volumeHandle": "v"}, "volumeSnapshotRef": owner, "volumeSnapshotClassName": "gold"})
            }
            Family::Group => json!({
                "source": {"volumeHandles": ["v"]},
                "volumeGroupSnapshotRef": owner,
                "volumeGroupSnapshotClassName": "gold",
            }),
        };
        json_patch::merge(&mut spec, &json!({"driver": "driver", "deletionPolicy": "Delete"}));
        Self {
            object: json!({"metadata": metadata, "spec": spec}),
            settings: Settings {
                naming: Naming { prefix: "cut".into(), length: -1 },
                extra_create_metadata: false,
                lists_snapshots: true,
                backoff: Backoff { start: Duration::from_secs(1), max: Duration::from_mins(5) },
            },
            class: Some(Class { is_ours: true, parameters: StringMap::new() }),
            secret: Ok(()),
            age: 0,
            meanwhile: None,
            outage: None,
            group: GroupState::Named,
            memory: Memory::default(),
            calls: Vec::new(),
            warnings: Vec::new(),
            family,
        }
    }

    /// Somebody else's write.
    pub fn patch(&mut self, patch: &Value) -> &mut Self {
        let version: u64 = self.object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap();
        json_patch::merge(&mut self.object, patch);
        self.object["metadata"]["resourceVersion"] = (version + 1).to_string().into();
        self
    }

    /// The patch that stands for the snapshot controller's annotation and its delete.
    pub fn release(&self) -> Value {
        let annotations = json!({self.family.words().names.being_deleted: "yes"});
        json!({"metadata": {"annotations": annotations, "deletionTimestamp": "2024-01-01T00:00:00Z"}})
    }

    pub fn released(&mut self) -> &mut Self {
        self.patch(&self.release())
    }

    pub fn being_created(&mut self, is_set: bool) -> &mut Self {
        let name = self.family.words().names.being_created;
        self.patch(&json!({"metadata": {"annotations": {name: is_set.then_some("yes")}}}))
    }

    pub fn with_secret(&mut self, name: &str) -> &mut Self {
        let names = self.family.words().names;
        self.patch(&json!({"metadata": {"annotations": {names.secret_name: name, names.secret_namespace: "ns"}}}))
    }

    pub fn imported(&mut self) -> &mut Self {
        let source = match self.family {
            Family::Snapshot => json!({"volumeHandle": null, "snapshotHandle": "id"}),
            Family::Group => {
                let handles = json!({"volumeGroupSnapshotHandle": "id", "volumeSnapshotHandles": ["member"]});
                json!({"volumeHandles": null, "groupSnapshotHandles": handles})
            }
        };
        self.patch(&json!({"spec": {"source": source}}))
    }

    pub fn content(&self) -> Option<Content> {
        let (scope, object) = (Scope { driver: "driver".into(), node: None }, self.object.clone());
        match self.family {
            Family::Snapshot => scope.content(from_value(object).unwrap()),
            Family::Group => scope.group_content(from_value(object).unwrap()),
        }
    }

    /// The driver's answer for the snapshot `id`.
    pub fn answer(&self, id: &str, ready_to_use: bool) -> Answer {
        let snapshot = |id: &str| csi::Snapshot { snapshot_id: id.into(), ready_to_use, ..Default::default() };
        match self.family {
            Family::Snapshot => Answer::Snapshot(Some(snapshot(id))),
            Family::Group => Answer::Group(Some(csi::VolumeGroupSnapshot {
                group_snapshot_id: id.into(),
                snapshots: vec![snapshot("member")],
                creation_time: None,
                ready_to_use,
            })),
        }
    }

    /// A reconcile in which the driver has the snapshot `id`, and deletes it if asked.
    pub fn served(&mut self, is_ready: bool) -> String {
        self.answered(&self.answer("id", is_ready))
    }

    pub fn answered(&mut self, answer: &Answer) -> String {
        self.reconcile(&Ok(answer.clone()))
    }

    pub fn failed(&mut self, code: Code) -> String {
        self.reconcile(&Err(CallError::answer(code, "no")))
    }

    /// Gives a word for each step. One that ends in `!` has recorded a warning.
    fn reconcile(&mut self, outcome: &Result<Answer, CallError>) -> String {
        let is_foreign = self.class.as_ref().is_some_and(|class| !class.is_ours);
        let mut attempt = Attempt::new(self.content().unwrap(), is_foreign, std::mem::take(&mut self.memory));
        attempt.set_group(self.group);
        let mut words = Vec::new();
        loop {
            assert!(words.len() < 20, "{words:?}");
            let step = next(&self.settings, &attempt, Timestamp::from_second(CREATED + self.age).unwrap());
            let (word, warned) = (word_for(&step), self.warnings.len());
            if let Some((_, patch)) = self.meanwhile.take_if(|(before, _)| *before == word) {
                self.patch(&patch);
            }
            let reply = match &step {
                _ if self.outage.take_if(|at| *at == word).is_some() => Some(Reply::ApiFailure),
                Step::GetContent => Some(Reply::Content(self.content())),
                Step::GetClass(_) => Some(Reply::Class(self.class.clone())),
                Step::ListMembers(_) => Some(Reply::Members(vec!["member".into()])),
                Step::ReadSecret(_) => Some(Reply::Secret(self.secret.clone())),
                Step::Write(write, warning) => {
                    Some(Reply::Write(self.write(write, attempt.content(), warning.clone())))
                }
                Step::Call(call, _) => {
                    self.calls.push(call.clone());
                    Some(Reply::Call(outcome.clone()))
                }
                Step::End(_, warning) => {
                    self.warnings.extend(warning.clone());
                    None
                }
            };
            words.push(if self.warnings.len() > warned { format!("{word}!") } else { word });
            let Some(reply) = reply else { break };
            attempt.record(step, reply);
        }
        self.memory = attempt.into_memory();
        words.join(" ")
    }

    fn write(&mut self, write: &Write, seen: &Content, warning: Option<Warning>) -> Written {
        let (_, patch) = write.patch(seen);
        if patch["metadata"]["resourceVersion"] != self.object["metadata"]["resourceVersion"] {
            return Written::Conflict;
        }
        self.warnings.extend(warning);
        Written::Applied(self.patch(&patch).content())
    }
}

fn word_for(step: &Step) -> String {
    let word = match step {
        Step::GetContent => "get",
        Step::GetClass(_) => "class",
        Step::ListMembers(_) => "members",
        Step::ReadSecret(_) => "secret",
        Step::Write(Write::BeingCreated(true), _) => "mark",
        Step::Write(Write::BeingCreated(false), _) => "unmark",
        Step::Write(Write::CallEnded, _) => "ended",
        Step::Write(Write::Status(_), _) => "status",
        Step::Write(Write::RemoveFinalizer, _) => "unfinalize",
        Step::Call(call, _) => match call.purpose() {
            Purpose::Create => "CREATE",
            Purpose::LookUp => "LOOKUP",
            Purpose::Delete => "DELETE",
        },
        Step::End(Outcome::Idle, _) => "idle",
        Step::End(Outcome::Done(_), _) => "done",
        Step::End(Outcome::Retry | Outcome::RetryRateLimited, _) => "retry",
        Step::End(Outcome::Wait(pause) | Outcome::InProgress(pause) | Outcome::Later(pause), _) => {
            return format!("wait-{}s", pause.as_secs());
        }
    };
    word.into()
}
