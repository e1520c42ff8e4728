//! A request as scenarios match it: `METHOD /path?query`, spelt the same whichever client sent it.

use http::{Method, Uri};

/// Leaves out empty parameters and an empty query, and puts `watch=true` first.
pub(super) fn of(method: &Method, uri: &Uri) -> String {
    let mut parameters: Vec<_> = uri.query().unwrap_or_default().split('&').filter(|it| !it.is_empty()).collect();
    parameters.sort_by_key(|parameter| *parameter != "watch=true");
    let mark = if parameters.is_empty() { "" } else { "?" };
    format!("{method} {}{mark}{}", uri.path(), parameters.join("&"))
}

/// What a request is about, in RBAC's terms. A part that the request does not have is empty.
pub(super) struct Attributes<'a> {
    pub verb: &'a str,
    pub group: &'a str,
    pub namespace: &'a str,
    pub resource: &'a str,
    pub name: &'a str,
    pub subresource: &'a str,
    pub path: &'a str,
}

impl<'a> Attributes<'a> {
    pub fn of(line: &'a str) -> Self {
        let (method, target) = line.split_once(' ').unwrap_or_default();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let segments: Vec<_> = path.split('/').skip(1).collect();
        let (group, rest) = match segments.as_slice() {
            ["api", _, rest @ ..] => ("", rest),
            ["apis", group, _, rest @ ..] => (*group, rest),
            _ => ("", &[][..]),
        };
        let (namespace, rest) = match rest {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            _ => ("", rest),
        };
        let [resource, name, subresource] = [0, 1, 2].map(|index| rest.get(index).copied().unwrap_or_default());
        let verb = match method {
            "GET" if query.starts_with("watch=true") => "watch",
            "GET" if name.is_empty() && !resource.is_empty() => "list",
            "POST" => "create",
            "PUT" => "update",
            "PATCH" => "patch",
            "DELETE" => "delete",
            _ => "get",
        };
        Self { verb, group, namespace, resource, name, subresource, path }
    }
}
