//! The cached contents and classes of one family, at one API version.

use std::sync::Arc;

use outrigger_common::{
    cluster::{
        Key, Kind, Object,
        api::{Api, ApiError, Encoded, Patch, Selector, Subresource},
        store::{Informer, Status, Store},
    },
    snapshot::{SnapshotClass, VolumeGroupSnapshotClass, kind, names::MANAGED_BY},
};

use crate::{content::Content, family::Family, objects::Scope, plan::Class};

pub struct Stores {
    /// A single snapshot's is kept only until it is settled, so a ready one takes no memory.
    pub contents: Store<Arc<Content>>,
    pub classes: Store<Arc<Class>>,
    family: Family,
    scope: Scope,
}

/// A content is found by the name of its class, and a group's also by its handle.
fn index_keys(content: &Content) -> Vec<Key> {
    let handle = content.handle().or(content.imported_handle()).filter(|_| content.family() == Family::Group);
    content.class.as_deref().map(Key::from).into_iter().chain(handle.map(group_key)).collect()
}

/// No class has a colon in its name.
fn group_key(handle: &str) -> Key {
    format!("group:{handle}").as_str().into()
}

fn informer<O: Object>(api_version: &'static str, selector: Selector) -> Informer<O> {
    Informer::selecting(selector).served_as(&[Kind { api_version, ..O::KIND }])
}

impl Stores {
    pub fn new(family: Family, scope: &Scope, api_version: &'static str) -> Self {
        let unsettled = |content: Option<Content>| content.filter(|content| !content.is_settled()).map(Arc::new);
        let (for_contents, for_classes) = (scope.clone(), scope.clone());
        let class = move |class| Some(Arc::new(for_classes.class(class)));
        let labels = scope.node.as_ref().map(|node| format!("{MANAGED_BY}={node}"));
        let selector = Selector { labels, ..Selector::default() };
        let (contents, classes) = match family {
            Family::Snapshot => (
                informer(api_version, selector)
                    .starting_from_cache()
                    .subscribe(move |object| unsettled(for_contents.content(object))),
                informer(api_version, Selector::default()).subscribe(class),
            ),
            Family::Group => (
                informer(api_version, selector)
                    .starting_from_cache()
                    .subscribe(move |object| for_contents.group_content(object).map(Arc::new)),
                informer(api_version, Selector::default())
                    .subscribe(move |VolumeGroupSnapshotClass(object)| class(object)),
            ),
        };
        Self { contents: contents.indexed(|content| index_keys(content)), classes, family, scope: scope.clone() }
    }

    /// Whether the API server lacks one of the two kinds at this version.
    pub fn lacks_a_kind(&self) -> bool {
        [self.classes.status(), self.contents.status()].contains(&Status::NotServed)
    }

    /// The cached VolumeGroupSnapshotContents that name the group snapshot `handle`.
    pub fn groups_with(&self, handle: &str) -> Vec<Arc<Content>> {
        let names = self.contents.lookup(&group_key(handle));
        names.iter().filter_map(|name| self.contents.get(name.as_str())).collect()
    }

    /// The IDs of the snapshots that VolumeSnapshotContents show to be in the group snapshot `group`.
    pub async fn list_members(&self, api: &Api, group: &str) -> Result<Vec<String>, ApiError> {
        let mut handles = Vec::new();
        let keep = |object: &Encoded| {
            handles.extend(object.decode().ok().and_then(|content| self.scope.member_handle(content, group)));
        };
        api.list(kind::CONTENT, &Selector::default(), keep).await?;
        Ok(handles)
    }

    pub fn has_foreign_class(&self, content: &Content) -> bool {
        content.class.as_ref().and_then(|name| self.classes.get(name)).is_some_and(|class| !class.is_ours)
    }

    pub async fn get_class(&self, api: &Api, name: &str) -> Result<Option<Class>, ApiError> {
        match self.classes.fetch::<SnapshotClass>(api, &name.into()).await {
            // No class can have such a name.
            Err(ApiError::BadRequest(_)) => Ok(None),
            outcome => Ok(outcome?.map(|class| self.scope.class(class))),
        }
    }

    pub async fn get_content(&self, api: &Api, name: &Key) -> Result<Option<Content>, ApiError> {
        self.decode(self.contents.send(name, api.get_raw(self.contents.kind(), name)).await?)
    }

    pub async fn patch_content(
        &self,
        api: &Api,
        name: &Key,
        subresource: Subresource,
        patch: &Patch,
    ) -> Result<Option<Content>, ApiError> {
        self.decode(self.contents.patch(api, name, subresource, patch).await?)
    }

    fn decode(&self, reply: Option<Encoded>) -> Result<Option<Content>, ApiError> {
        let Some(reply) = reply else { return Ok(None) };
        Ok(match self.family {
            Family::Snapshot => self.scope.content(reply.decode()?),
            Family::Group => self.scope.group_content(reply.decode()?),
        })
    }
}
