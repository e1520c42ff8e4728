//! Gathers what a call needs: the class, the Secret, and a fresh look at the content.

use jiff::Timestamp;
use outrigger_common::cluster::secrets::SecretRef;

use super::{
    attempt::Attempt,
    call::Call,
    request::{self, Class, Settings},
    step::{Step, Write},
};
use crate::{family::Family, status::Status};

/// The next step toward a call, or why the call cannot be made.
pub type Planned = Result<Step, String>;

/// The steps up to and including a create call, which is also how a dynamic content is polled.
pub fn create(settings: &Settings, attempt: &Attempt) -> Planned {
    let content = &attempt.content;
    let sent = attempt.memory.create.clone();
    let built = match &sent {
        Some(sent) if !attempt.may_change_request() => Ok(sent.clone()),
        _ => {
            let kind = content.words().kind;
            match content.class.as_deref().map(|name| (name, read_class(attempt, name))) {
                None => Err(format!("the content names no {kind}Class")),
                Some((name, ClassRead::Due)) => return Ok(Step::GetClass(name.into())),
                Some((name, ClassRead::Missing)) => Err(format!("{kind}Class {name} not found")),
                Some((_, ClassRead::Found(class))) if class.is_ours => request::create(settings, content, class),
                Some((name, ClassRead::Found(_))) => Err(format!("{kind}Class {name} is another driver's")),
            }
        }
    };
    let call = built.or_else(|cause| sent.ok_or(cause))?;
    let secret = request::annotated_secret(content)?;
    if let Some(step) = read_secret(attempt, secret.as_ref())? {
        return Ok(step);
    }
    // Until the status has the handle, the annotation is the only record that the storage may hold a snapshot.
    if content.handle().is_none() && !content.is_being_created {
        return Ok(Step::Write(Write::BeingCreated(true), None));
    }
    Ok(call_when_fresh(attempt, call, secret))
}

/// The steps up to and including the call that asks for the state of the snapshot `handle`.
pub fn look_up(settings: &Settings, attempt: &Attempt, handle: &str, now: Timestamp) -> Planned {
    let content = &attempt.content;
    let secret = match &content.class {
        // The call is made for the deletion's sake, so it goes to the account that the deletion would go to.
        _ if content.is_in_group() || attempt.is_released() && content.secret.is_some() => {
            request::annotated_secret(content)?
        }
        None => None,
        Some(name) => match read_class(attempt, name) {
            ClassRead::Due => return Ok(Step::GetClass(name.clone())),
            ClassRead::Found(class) => request::look_up_secret(content, class)?,
            // A deletion never needs the class.
            ClassRead::Missing if attempt.is_released() => None,
            ClassRead::Missing => return Err(format!("{}Class {name} not found", content.words().kind)),
        },
    };
    let call = request::look_up(content, handle)?;
    if let Some(step) = read_secret(attempt, secret.as_ref())? {
        return Ok(step);
    }
    // Upstream too needs the class and the Secret before it trusts a handle, and keeps the snapshot without them.
    if content.family() == Family::Snapshot && !settings.lists_snapshots {
        let trusted = Status { handle: Some(handle.into()), ready_to_use: Some(true), ..Status::default() };
        let status = content.status.clone().unwrap_or_default().with_answer(&trusted, now);
        return Ok(Step::Write(Write::Status(status), None));
    }
    Ok(Step::Call(call, secret))
}

/// The steps up to and including `call`, which reads with the Secret that the content's annotations name.
pub fn ask(attempt: &Attempt, call: Call) -> Planned {
    let secret = request::annotated_secret(&attempt.content)?;
    Ok(read_secret(attempt, secret.as_ref())?.unwrap_or(Step::Call(call, secret)))
}

/// The steps up to and including the call that deletes the snapshot `handle`, or the group with its `members`.
pub fn delete(attempt: &Attempt, handle: &str, members: Vec<String>) -> Planned {
    let call = request::delete(&attempt.content, handle, members);
    let secret = request::annotated_secret(&attempt.content)?;
    Ok(read_secret(attempt, secret.as_ref())?.unwrap_or_else(|| call_when_fresh(attempt, call, secret)))
}

/// A call that changes the storage comes right after the API server has shown that the content still asks for it.
fn call_when_fresh(attempt: &Attempt, call: Call, secret: Option<SecretRef>) -> Step {
    if attempt.is_fresh { Step::Call(call, secret) } else { Step::GetContent }
}

enum ClassRead<'a> {
    Due,
    Missing,
    Found(&'a Class),
}

fn read_class<'a>(attempt: &'a Attempt, name: &str) -> ClassRead<'a> {
    match &attempt.class {
        Some((read, class)) if read == name => class.as_ref().map_or(ClassRead::Missing, ClassRead::Found),
        _ => ClassRead::Due,
    }
}

/// None if the executor holds the Secret, or none is needed.
fn read_secret(attempt: &Attempt, wanted: Option<&SecretRef>) -> Result<Option<Step>, String> {
    let Some(wanted) = wanted else { return Ok(None) };
    match &attempt.secret {
        Some((read, Ok(()))) if read == wanted => Ok(None),
        Some((read, Err(failure))) if read == wanted => Err(failure.message.clone()),
        _ => Ok(Some(Step::ReadSecret(wanted.clone()))),
    }
}
