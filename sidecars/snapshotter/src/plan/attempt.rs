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

/// A driver may give these final answers although it has taken the snapshot, and may answer otherwise next time.
const UNCLEAR: [Code; 4] = [Code::INTERNAL, Code::UNKNOWN, Code::DATA_LOSS, Code::ALREADY_EXISTS];
/// It follows a later error in the status, so that the doubt outlasts a restart.
const EARLIER_DOUBT: &str = "an earlier call may have taken the snapshot";
/// How often the driver is asked about a released content's snapshot, while its answers do not show whether it exists.
const UNCLEAR_TRIES: u32 = 3;
/// How often that is tried in all, with calls that get no answer and calls that cannot be made.
const LAST_TRIES: u32 = 6;
/// How often an unanswered create call is repeated as it was, before the class is read again.
const UNCHANGED_TRIES: u32 = 5;

/// What has become of the group snapshot that a VolumeSnapshotContent's snapshot belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupState {
    /// A VolumeGroupSnapshotContent names it.
    Named,
    /// It has been deleted, or is about to be.
    Deleted,
    /// Its content has gone without deleting it.
    Dropped,
    /// This process has seen no content for it.
    Unknown,
}

/// What the process knows of a content from earlier reconciles. A new process does without it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// The content that this is about. A new one of the same name starts afresh.
    uid: String,
    /// The create call that is unanswered or uploading. It can be repeated whatever becomes of the class.
    pub(super) create: Option<Call>,
    /// How many create calls have failed in a row. A refusal counts as [`UNCHANGED_TRIES`].
    failed_creates: u32,
    /// Whether the content had the annotation `being-created`, and no handle, when it was last seen.
    is_unanswered: bool,
    /// Whether a create call has ended with one of the codes in [`UNCLEAR`].
    had_unclear_refusal: bool,
    /// The driver's answer. It outlasts its reconcile only if the status does not have the handle yet.
    pub(super) answer: Option<Status>,
    /// The calls since the content's release that have not shown whether there is a snapshot to delete.
    pub(super) unclear_tries: u32,
    /// The reconciles since then that upstream would not have waited for.
    pub(super) last_tries: u32,
    pub(super) has_deleted_snapshot: bool,
    /// The IDs of a group's snapshots, where the group's content does not list them.
    pub(super) members: Option<Vec<String>>,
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
    pub(super) group: GroupState,
    /// Whether the driver has been asked for the snapshots of a group that is to be deleted.
    pub(super) has_asked_for_members: bool,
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
    /// Whether it has removed that annotation with a warning.
    has_given_up: bool,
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
    /// The ID that the driver has answered, or the name in its unanswered call, while no status shows the snapshot.
    pub fn unrecorded_snapshot(&self) -> Option<&str> {
        let call = self.create.as_ref()?;
        let answered = self.answer.as_ref().and_then(|answer| answer.handle.as_deref());
        answered.or(call.name().filter(|_| self.is_unanswered))
    }

    pub(super) fn is_out_of_tries(&self) -> bool {
        self.unclear_tries >= UNCLEAR_TRIES || self.last_tries >= LAST_TRIES
    }

    fn add_members(&mut self, handles: impl IntoIterator<Item = String>) {
        let members = self.members.get_or_insert_default();
        members.extend(handles.into_iter().filter(|handle| !handle.is_empty()));
        members.sort();
        members.dedup();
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
            group: GroupState::Unknown,
            has_asked_for_members: false,
            is_fresh: false,
            had_conflict: false,
            had_api_failure: false,
            class: None,
            secret: None,
            failure: None,
            has_written: false,
            has_annotated: false,
            has_given_up: false,
        }
    }

    /// Tells what has become of the group that the content's status names.
    pub fn set_group(&mut self, state: GroupState) {
        self.group = state;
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
            (Step::ListMembers(_), Reply::Members(handles)) => self.memory.add_members(handles),
            (Step::ReadSecret(reference), Reply::Secret(outcome)) => {
                self.had_api_failure = outcome.as_ref().is_err_and(|failure| !failure.is_lasting);
                self.secret = Some((reference, outcome));
            }
            (Step::Write(write, warning), Reply::Write(Written::Applied(content))) => {
                self.has_written = true;
                self.has_annotated |= write == Write::BeingCreated(true);
                if write == Write::BeingCreated(false) && self.content.handle().is_none() {
                    self.memory.create = None;
                    self.has_given_up = warning.is_some();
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
        let was_a_last_try = self.is_on_last_tries() && !self.had_api_failure;
        let Self { content, mut memory, is_gone, .. } = self;
        memory.last_tries = memory.last_tries.saturating_add(was_a_last_try.into());
        let has_handle = content.handle().is_some();
        memory.answer.take_if(|_| has_handle);
        memory.create.take_if(|_| content.is_ready());
        memory.members.take_if(|_| content.is_ready());
        memory.is_unanswered = content.is_being_created && !has_handle;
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

    /// Whether upstream would have let the content go by now, so that what we still try must be bounded.
    pub(super) fn is_on_last_tries(&self) -> bool {
        let content = &self.content;
        let has_call_ended = content.is_being_created && (content.has_call_ended || self.memory.unclear_tries > 0);
        self.is_released() && content.handle().is_none() && (has_call_ended || content.is_unbound_import())
    }

    /// Whether the remembered create call gives way to one that is built from the class, which may have been mended.
    pub(super) fn may_change_request(&self) -> bool {
        self.memory.failed_creates >= UNCHANGED_TRIES && self.content.handle().is_none() && !self.is_released()
    }

    /// Whether the driver has refused a create call in words that leave a doubt. The status outlasts a restart.
    pub(super) fn had_unclear_refusal(&self) -> bool {
        let error = self.content.status.as_ref().and_then(|status| status.error.as_ref()?.message.as_deref());
        let is_quoted = |code: &Code| error.is_some_and(|error| error.contains(&format!("code = {code} ")));
        let is_noted = UNCLEAR.iter().any(is_quoted) || error.is_some_and(|error| error.ends_with(EARLIER_DOUBT));
        !self.has_given_up && (self.memory.had_unclear_refusal || is_noted)
    }

    /// The cause of a failed call, for the status.
    pub(super) fn describe(&self, failure: &Failure) -> String {
        let is_clear_refusal = failure.purpose == Purpose::Create && !UNCLEAR.contains(&failure.error.code);
        if is_clear_refusal && self.had_unclear_refusal() {
            return format!("{}; {EARLIER_DOUBT}", failure.error);
        }
        failure.error.to_string()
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
        // The only look-up of a released content that has a handle is the one for its group's members.
        if purpose == Purpose::LookUp && self.is_released() && self.content.handle().is_some() {
            self.has_asked_for_members = true;
            if let Ok(Answer::Group(Some(group))) = outcome {
                self.memory.add_members(group.snapshots.into_iter().map(|snapshot| snapshot.snapshot_id));
            }
            return;
        }
        match outcome.and_then(|answer| call.interpret(&self.content, answer)) {
            Ok(answer) => {
                self.memory.has_deleted_snapshot = answer.is_none();
                self.memory.answer = answer;
                self.memory.failed_creates = 0;
                self.memory.had_unclear_refusal = false;
                self.failure = None;
            }
            Err(error) => self.record_failure(purpose, error),
        }
        // A request that has failed for good is not worth keeping, for the class may be mended.
        if purpose == Purpose::Create && self.failure.as_ref().is_none_or(|failure| failure.verdict == Verdict::Open) {
            self.memory.create = Some(call);
        }
    }

    fn record_failure(&mut self, purpose: Purpose, error: CallError) {
        let verdict = self.judge(purpose, &error);
        let is_released = self.is_released();
        let memory = &mut self.memory;
        let may_pass = purpose != Purpose::Create || UNCLEAR.contains(&error.code);
        if verdict == Verdict::Unclear && is_released {
            memory.unclear_tries = if may_pass { memory.unclear_tries.saturating_add(1) } else { UNCLEAR_TRIES };
        }
        if purpose == Purpose::Create {
            memory.had_unclear_refusal |= verdict != Verdict::Open && may_pass;
            memory.failed_creates = match verdict {
                // An earlier request of this name has worked, so that is the one to repeat.
                _ if error.code == Code::ALREADY_EXISTS => 0,
                Verdict::Open => memory.failed_creates.saturating_add(1),
                Verdict::Unclear | Verdict::Absent => UNCHANGED_TRIES,
            };
        }
        memory.members = None;
        self.failure = Some(Failure { purpose, error, verdict });
    }

    fn judge(&self, purpose: Purpose, error: &CallError) -> Verdict {
        if error.finality(&[Code::RESOURCE_EXHAUSTED], &[]) == Finality::Open {
            return Verdict::Open;
        }
        // Another program may have dropped the content's annotation since a call that this process remembers.
        let follows_open_call = self.memory.create.is_some() || self.content.is_being_created && !self.has_annotated;
        let is_absent = match purpose {
            // No refusal shows that an earlier call has not worked: a driver may check the volume before the name.
            Purpose::Create => !follows_open_call,
            Purpose::LookUp => error.code == Code::NOT_FOUND,
            Purpose::Delete => false,
        };
        if is_absent { Verdict::Absent } else { Verdict::Unclear }
    }
}
