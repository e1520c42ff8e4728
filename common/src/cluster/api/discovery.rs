//! Asks the API server which kinds it serves.

use http::StatusCode;
use kube::{
    client::Body,
    core::{ApiResource, GroupVersion, params::GetParams},
    error::DiscoveryError,
};

use super::{
    access::Permission,
    client::Api,
    error::ApiError,
    request::{Request, collection_at},
    verbs::unless_not_found,
    wire::Encoded,
};
use crate::cluster::{Accept, Key, Kind};

impl Api {
    /// Whether discovery lists `kind` at its version.
    pub async fn serves(&self, kind: Kind) -> Result<bool, ApiError> {
        Ok(self.discover(kind.api_version, kind.name).await?.is_some())
    }

    /// The first of `versions` of one kind that discovery lists.
    pub async fn first_served(&self, versions: &[Kind]) -> Result<Option<Kind>, ApiError> {
        for kind in versions {
            if self.serves(*kind).await? {
                return Ok(Some(*kind));
            }
        }
        Ok(None)
    }

    /// Reads a namespaced object of a kind that only discovery can describe, such as an owner.
    pub async fn get_by_reference(
        &self,
        api_version: &str,
        kind: &str,
        key: &Key,
    ) -> Result<Option<Encoded<'static>>, ApiError> {
        let Some(ApiResource { group, plural, .. }) = self.discover(api_version, kind).await? else { return Ok(None) };
        let request = collection_at(api_version, &plural, key.namespace())?.get(key.name(), &GetParams::default())?;
        let request = Request::new(Permission { verb: "get", group, resource: plural }, key.name(), request);
        unless_not_found(self.fetch_object(&request).await)
    }

    async fn discover(&self, api_version: &str, kind: &str) -> Result<Option<ApiResource>, ApiError> {
        let version: GroupVersion = api_version.parse().map_err(|error| ApiError::BadRequest(format!("{error}")))?;
        let client = self.discovery_client();
        let error = match kube::discovery::pinned_kind(&client, &version.with_kind(kind)).await {
            Ok((resource, _)) => return Ok(Some(resource)),
            Err(kube::Error::Discovery(DiscoveryError::MissingKind(_))) => return Ok(None),
            Err(error) => ApiError::from(error),
        };
        if error.code() != Some(StatusCode::NOT_FOUND) || !api_version.contains('/') {
            return Err(error);
        }
        // The API server's 404 for an unknown version reads like a gateway's, so the list of groups must confirm it.
        let groups = client.list_api_groups().await?.groups;
        let is_listed = groups.iter().flat_map(|group| &group.versions).any(|it| it.group_version == api_version);
        if is_listed { Err(error) } else { Ok(None) }
    }

    /// A kube client whose requests pass this one's rate limit, retries and metrics.
    fn discovery_client(&self) -> kube::Client {
        let api = self.accepting(Accept::Json);
        let fetch = move |request: http::Request<Body>| {
            let api = api.clone();
            async move {
                let reply = api.fetch(&Request::non_resource("discovery", request.uri().path())?).await?;
                Ok::<_, ApiError>(http::Response::new(Body::from(reply.bytes().to_vec())))
            }
        };
        kube::Client::new(tower::service_fn(fetch), "")
    }
}
