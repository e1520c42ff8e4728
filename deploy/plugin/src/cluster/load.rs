//! Makes the reads that a pure function asks for, until it asks for no more.

use std::{collections::BTreeSet, fmt};

use jiff::Timestamp;
use outrigger_common::{
    cluster::api::{Api, ApiError, Selector},
    storage::VolumeAttributesClass,
};
use serde::Serialize;

use super::{
    store::{Cluster, Read},
    view::View,
};
use crate::{name::Resource, terminal::Progress};

/// Past this many reads of one kind at once, one list is cheaper.
const MAX_SINGLE_READS: usize = 20;
/// Secrets are never listed, so there is a limit on how many are looked for.
const MAX_SECRETS: usize = 500;

/// Something that could not be read.
#[derive(Clone, Serialize)]
pub struct Unread {
    pub what: String,
    pub error: String,
}

impl fmt::Display for Unread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cannot read {}: {}", self.what, self.error)
    }
}

pub struct Loader {
    api: Api,
    pub cluster: Cluster,
    /// It is from before any read, so a long list does not make a Lease look expired.
    pub now: Timestamp,
}

impl Loader {
    pub fn new(api: Api) -> Self {
        Self { api, cluster: Cluster::default(), now: Timestamp::now() }
    }

    pub fn view(&self) -> View<'_> {
        View::new(&self.cluster, self.now)
    }

    /// Runs `decide` again after each round of the reads that it wanted. Gives its last answer, and what that lacks.
    pub async fn answer<T>(&mut self, decide: impl Fn(&mut View) -> T) -> (T, Vec<Unread>) {
        loop {
            let mut view = self.view();
            let answer = decide(&mut view);
            let (failed, new): (BTreeSet<_>, _) =
                view.wanted.into_iter().partition(|read| self.cluster.outcome(read).is_some());
            if new.is_empty() {
                return (answer, failed.iter().map(|read| self.unread(read)).collect());
            }
            drop(answer);
            for resource in Resource::ALL {
                self.read_all(resource, new.iter().filter(|read| read.resource() == resource).collect()).await;
            }
        }
    }

    fn unread(&self, read: &Read) -> Unread {
        let plural = read.resource().kind().plural;
        let what = match (read, read.namespace()) {
            (Read::Object(name), _) => name.to_string(),
            (_, "") => plural.into(),
            (_, namespace) => format!("{plural} in the namespace {namespace}"),
        };
        Unread { what, error: self.cluster.outcome(read).and_then(|(_, error)| error).unwrap_or_default().into() }
    }

    async fn read_all(&mut self, resource: Resource, reads: Vec<&Read>) {
        if resource == Resource::Secret && reads.len() > MAX_SECRETS {
            for read in reads.into_iter().take(MAX_SECRETS) {
                self.read(read.clone()).await;
            }
            let error = format!("only {MAX_SECRETS} are looked for");
            self.cluster.record(Read::List(resource, String::new()), Some(error));
        } else if resource != Resource::Secret && reads.len() > MAX_SINGLE_READS {
            let namespace = reads[0].namespace();
            let is_shared = reads.iter().all(|read| read.namespace() == namespace);
            self.read(Read::List(resource, if is_shared { namespace.into() } else { String::new() })).await;
        } else {
            for read in reads {
                self.read(read.clone()).await;
            }
        }
    }

    async fn read(&mut self, read: Read) {
        if self.cluster.outcome(&read).is_some() {
            return;
        }
        let error = self.fetch(&read).await.err();
        // Each further request to an API server that does not answer would wait as long.
        let read = match error {
            Some(ApiError::Unreachable(_)) => Read::List(read.resource(), String::new()),
            _ => read,
        };
        // An object that did not decode has been recorded as failed already.
        if error.is_some() || self.cluster.outcome(&read).is_none() {
            self.cluster.record(read, error.map(|error| error.to_string()));
        }
    }

    async fn fetch(&mut self, read: &Read) -> Result<(), ApiError> {
        let (api, resource) = (&self.api, read.resource());
        let served = match resource {
            Resource::AttributesClass => api.first_served(&VolumeAttributesClass::VERSIONS).await?,
            _ if resource.kind().is_custom => api.first_served(&[resource.kind()]).await?,
            _ => Some(resource.kind()),
        };
        let Some(kind) = served else { return Ok(()) };
        let fields = match read {
            Read::Object(name) => {
                match api.get_raw(kind, &name.key).await? {
                    Some(_) if resource == Resource::Secret => self.cluster.insert_name(name.clone()),
                    Some(object) => self.cluster.insert(resource, &object),
                    None => {}
                }
                return Ok(());
            }
            Read::List(Resource::Event, _) => Some("type=Warning".into()),
            Read::List(..) | Read::TroubledPods(_) => None,
        };
        let mut progress = Progress::new(kind.plural);
        let selector = Selector { namespace: read.namespace().into(), labels: None, fields };
        api.list(kind, &selector, |object| {
            progress.advance();
            match read {
                Read::TroubledPods(_) => self.cluster.insert_if_troubled(object),
                Read::List(..) | Read::Object(_) => self.cluster.insert(resource, object),
            }
        })
        .await
    }
}
