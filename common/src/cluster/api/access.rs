//! What the authorizer is asked for a request.

use crate::cluster::{Key, Kind};

/// One verb on one resource.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permission {
    /// Such as `list`.
    pub verb: &'static str,
    /// The API group, which is empty for the core kinds.
    pub group: String,
    /// With its subresource, as in `persistentvolumeclaims/status`.
    pub resource: String,
}

impl Permission {
    /// `verb` on the objects of `kind`.
    pub fn new(verb: &'static str, kind: Kind) -> Self {
        Self { verb, group: kind.group().into(), resource: kind.plural.into() }
    }

    /// The same on their `/status`.
    #[must_use]
    pub fn on_status(mut self) -> Self {
        self.resource.push_str("/status");
        self
    }

    /// The resource without its subresource.
    pub fn plural(&self) -> &str {
        self.resource.split_once('/').map_or(&self.resource, |(plural, _)| plural)
    }
}

/// A permission, with where it is needed. A role may grant it in one namespace, or for one name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Access {
    /// The verb and the resource.
    pub permission: Permission,
    /// Empty for all namespaces.
    pub namespace: String,
    /// Empty for all objects.
    pub name: String,
}

impl From<Permission> for Access {
    fn from(permission: Permission) -> Self {
        Self { permission, namespace: String::new(), name: String::new() }
    }
}

impl Access {
    /// `verb` on all objects of `kind`.
    pub fn new(verb: &'static str, kind: Kind) -> Self {
        Permission::new(verb, kind).into()
    }

    /// The same in one namespace.
    #[must_use]
    pub fn within(self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// The same on one object.
    #[must_use]
    pub fn on_object(self, key: &Key) -> Self {
        Self { name: key.name().into(), ..self.within(key.namespace()) }
    }
}
