//! What one reconcile of a content has learnt so far, and what is remembered for the next.

use outrigger_common::{
    cluster::{queue::Outcome, secrets::SecretRef},
    driver::{CallError, Code, Finality},
};

use super::{
    call::{Answer, Call, Purpose},
    request::Class,
    step::{Reply, SecretFailure, Step, Write, Written},
};
use crate::{content::Content, status::Status};

/// After a create call that may have worked, these answers do not show that it has not.
const UNCLEAR_AFTER_OPEN: [Code; 4] = [Code::INTERNAL, Code::UNKNOWN, Code::DATA_LOSS, Code::ALREADY_EXISTS];
/// How often the driver is asked about a released content's snapshot, while its answers do not show whether it exists.
const UNCLEAR_TRIES: u32 = 3;

/// What the process knows of a content from earlier reconciles. A new process does without it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// The content that this is about. A new one of the same name starts afresh.
    uid: String,
    /// The create call that is unanswered or uploading. It is repeated as it was, whatever becomes of the class.
    pub(super) create: Option<Call>,
    /// The driver's answer. It outlasts its reconcile only if the status does not have the handle yet.
    pub(super) answer: Option<Status>,
    /// The calls since the content's release that have not shown whether there is a snapshot to delete.
    pub(super) unclear_tries: u32,
    pub(super) has_deleted_snapshot: bool,
}

/// One reconcile of one content.
#[derive(Clone, Debug)]
pub struct Attempt {
    /// As it was last read or written.
    pub(super) content: Content,
    pub(super) is_gone: bool,
    pub(super) memory: Memory,
    /// Whether the class is another driver's.
    pub(super) has_foreign_class: bool,
    /// Whether the API server has shown the content since the class and the Secret were read.
    pub(super) is_fresh: bool,
    pub(super) had_conflict: bool,
    pub(super) had_api_failure: bool,
    /// The name of the class that was read, and the class if it exists.
    pub(super) class: Option<(String, Option<Class>)>,
    pub(super) secret: Option<(SecretRef, Result<(), SecretFailure>)>,
    pub(super) failure: Option<Failure>,
    has_written: bool,
    /// Whether this attempt has added the annotation that says that a create call may be unanswered.
    has_annotated: bool,
}

/// A failed call.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub purpose: Purpose,
    pub error: CallError,
    pub verdict: Verdict,
}

/// What a failed call says about the storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// The call may still be running.
    Open,
    /// The call has ended, and does not show whether the snapshot exists.
    Unclear,
    /// There is no snapshot.
    Absent,
}

impl Memory {
    /// The ID that the driver has answered, while no status shows it.
    pub fn unrecorded_handle(&self) -> Option<&str> {
        self.answer.as_ref()?.handle.as_deref()
    }

    pub(super) fn is_out_of_tries(&self) -> bool {
        self.unclear_tries >= UNCLEAR_TRIES
    }
}

impl Attempt {
    /// Begins with the cached `content`. `has_foreign_class` tells whether its cached class is another driver's.
    pub fn new(content: Content, has_foreign_class: bool, memory: Memory) -> Self {
        Self {
            memory: if memory.uid == content.uid { memory } else { Memory::default() },
            content,
            is_gone: false,
            has_foreign_class,
            is_fresh: false,
            had_conflict: false,
            had_api_failure: false,
            class: None,
            secret: None,
            failure: None,
            has_written: false,
            has_annotated: false,
        }
    }

    /// The content that the next write is planned on.
    pub fn content(&self) -> &Content {
        &self.content
    }

    /// Takes note of how `step` has ended.
    pub fn record(&mut self, step: Step, reply: Reply) {
        self.is_fresh = false;
        match (step, reply) {
            (Step::GetContent, Reply::Content(content)) => self.see(content),
            (Step::GetClass(name), Reply::Class(class)) => {
                self.has_foreign_class = class.as_ref().is_some_and(|class| !class.is_ours);
                self.class = Some((name, class));
            }
            (Step::ReadSecret(reference), Reply::Secret(outcome)) => {
                self.had_api_failure = outcome.as_ref().is_err_and(|failure| !failure.is_lasting);
                self.secret = Some((reference, outcome));
            }
            (Step::Write(write, _), Reply::Write(Written::Applied(content))) => {
                self.has_written = true;
                self.has_annotated |= write == Write::BeingCreated(true);
                if write == Write::BeingCreated(false) && self.content.handle().is_none() {
                    self.memory.create = None;
                }
                self.see(content);
            }
            (Step::Write(..), Reply::Write(Written::Conflict)) => self.had_conflict = true,
            (Step::Call(call, _), Reply::Call(outcome)) => self.record_call(call, outcome),
            _ => self.had_api_failure = true,
        }
    }

    /// Ends the reconcile, and gives what the next one needs to know.
    pub fn into_memory(self) -> Memory {
        let Self { content, mut memory, is_gone, .. } = self;
        let has_handle = content.handle().is_some();
        memory.answer.take_if(|_| has_handle);
        memory.create.take_if(|_| content.is_ready());
        memory.uid.clear();
        if is_gone || memory == Memory::default() {
            return Memory::default();
        }
        Memory { uid: content.uid, ..memory }
    }

    /// Once its snapshot is deleted, a content stays released even if another program drops the annotation.
    pub(super) fn is_released(&self) -> bool {
        self.content.is_released() || self.memory.has_deleted_snapshot
    }

    pub(super) fn failure_of(&self, purpose: Purpose) -> Option<&Failure> {
        self.failure.as_ref().filter(|failure| failure.purpose == purpose)
    }

    /// How a reconcile ends that finds `operation` complete. It counts in the metrics only if it had a part in that.
    pub(super) fn done(&self, operation: &'static str) -> Outcome {
        if self.has_written { Outcome::Done(operation) } else { Outcome::Idle }
    }

    fn see(&mut self, content: Option<Content>) {
        (self.is_fresh, self.had_conflict) = (true, false);
        match content {
            Some(content) if content.uid == self.content.uid => self.content = content,
            _ => self.is_gone = true,
        }
    }

    fn record_call(&mut self, call: Call, outcome: Result<Answer, CallError>) {
        let purpose = call.purpose();
        match outcome.and_then(|answer| call.interpret(answer)) {
            Ok(answer) => {
                self.memory.has_deleted_snapshot = answer.is_none();
                (self.memory.answer, self.failure) = (answer, None);
            }
            Err(error) => {
                let verdict = self.judge(purpose, &error);
                if verdict == Verdict::Unclear && self.is_released() {
                    self.memory.unclear_tries = self.memory.unclear_tries.saturating_add(1);
                }
                self.failure = Some(Failure { purpose, error, verdict });
            }
        }
        // A request that has failed for good is not worth keeping, for the class may be mended.
        if purpose == Purpose::Create && self.failure.as_ref().is_none_or(|failure| failure.verdict == Verdict::Open) {
            self.memory.create = Some(call);
        }
    }

    fn judge(&self, purpose: Purpose, error: &CallError) -> Verdict {
        if error.finality(&[Code::RESOURCE_EXHAUSTED], &[]) == Finality::Open {
            return Verdict::Open;
        }
        // Another program may have dropped the content's annotation since a call that this process remembers.
        let follows_open_call = self.memory.create.is_some() || self.content.is_being_created && !self.has_annotated;
        let is_absent = match purpose {
            Purpose::Create => !(follows_open_call && UNCLEAR_AFTER_OPEN.contains(&error.code)),
            Purpose::LookUp => matches!(error.code, Code::NOT_FOUND | Code::INVALID_ARGUMENT),
            Purpose::Delete => false,
        };
        if is_absent { Verdict::Absent } else { Verdict::Unclear }
    }
}
