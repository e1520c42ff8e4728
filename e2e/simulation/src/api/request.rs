//! What an HTTP request asks of a stored kind.

use std::{collections::BTreeMap, fmt};

use http::{Method, header::CONTENT_TYPE, request::Parts};
use serde_json::Value;

use super::{
    object::{KINDS, Kind, Object},
    patch::PatchType,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch(PatchType),
    Delete,
}

pub struct Request {
    pub verb: Verb,
    pub kind: Kind,
    /// Empty for a list and a watch.
    pub name: String,
    pub is_for_status: bool,
    pub body: Value,
    query: BTreeMap<String, String>,
}

impl Request {
    /// None if the path is not that of a stored kind.
    pub fn parse(head: &Parts, body: &[u8]) -> Option<Self> {
        let mut segments = head.uri.path().split('/');
        let names = segments.find_map(|segment| KINDS.iter().find(|names| names.plural == segment))?;
        let name = segments.next();
        let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let query: BTreeMap<_, _> = query.into_owned().collect();
        let verb = match head.method {
            Method::GET if name.is_some() => Verb::Get,
            Method::GET if query.contains_key("watch") => Verb::Watch,
            Method::GET => Verb::List,
            Method::POST => Verb::Create,
            Method::PUT => Verb::Update,
            Method::DELETE => Verb::Delete,
            _ => Verb::Patch(match head.headers.get(CONTENT_TYPE)?.to_str().ok()? {
                "application/json-patch+json" => PatchType::Json,
                "application/merge-patch+json" => PatchType::Merge,
                "application/strategic-merge-patch+json" if !names.kind.is_custom() => PatchType::Strategic,
                _ => return None,
            }),
        };
        let body = if body.is_empty() { Value::Null } else { serde_json::from_slice(body).ok()? };
        let name = name.or(body["metadata"]["name"].as_str()).unwrap_or_default().to_owned();
        Some(Self { verb, kind: names.kind, name, is_for_status: segments.next() == Some("status"), body, query })
    }

    pub fn is_write(&self) -> bool {
        !matches!(self.verb, Verb::Get | Verb::List | Verb::Watch)
    }

    pub fn parameter<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.query.get(name)?.parse().ok()
    }

    /// Whether a list or a watch covers the object. Each term of a selector is `=` or `!=`.
    pub fn selects(&self, object: &Object) -> bool {
        let terms = |selector| self.query.get(selector).into_iter().flat_map(|terms| terms.split_terminator(','));
        let label = |key: &str| object.at("metadata.labels")[key].as_str().unwrap_or_default();
        object.kind == self.kind
            && terms("labelSelector").all(|term| holds(term, label))
            && terms("fieldSelector").all(|term| holds(term, |path| object.text(path)))
    }
}

fn holds<'a>(term: &str, value_of: impl Fn(&str) -> &'a str) -> bool {
    if let Some((key, value)) = term.split_once("!=") {
        return value_of(key) != value;
    }
    let (key, value) = term.split_once('=').unwrap();
    value_of(key) == value
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if let Verb::Patch(_) = self.verb { "Patch".into() } else { format!("{:?}", self.verb) };
        write!(f, "{verb} {:?} {}", self.kind, self.name)?;
        if self.is_for_status {
            write!(f, "/status")?;
        }
        if self.is_write() { write!(f, " {}", self.body) } else { Ok(()) }
    }
}
