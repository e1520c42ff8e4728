//! Finds the version at which the API server serves a kind.

use parking_lot::Mutex;

use super::{client::Api, error::ApiError};
use crate::cluster::Kind;

/// One kind at several versions. An upgrade can add or remove one, so discovery is asked until it names one, and again
/// after [`Self::forget`].
pub struct ServedVersion {
    /// The best comes first.
    versions: Vec<Kind>,
    found: Mutex<Option<Kind>>,
}

impl ServedVersion {
    /// Chooses among `versions`, best first.
    ///
    /// # Panics
    ///
    /// If there are none.
    pub fn among(versions: &[Kind]) -> Self {
        assert!(!versions.is_empty(), "a kind has at least one version");
        Self { versions: versions.into(), found: Mutex::default() }
    }

    /// The best version that discovery lists. None if it lists none.
    pub async fn find(&self, api: &Api) -> Result<Option<Kind>, ApiError> {
        if self.found.lock().is_none() {
            let served = Box::pin(api.first_served(&self.versions)).await?;
            *self.found.lock() = served;
        }
        Ok(*self.found.lock())
    }

    /// The version to list. If discovery names none it is the best, and the list then tells what is wrong.
    pub(crate) async fn choose(&self, api: &Api) -> Kind {
        if self.versions.len() > 1
            && let Err(error) = self.find(api).await
        {
            tracing::debug!(kind = self.kind().name, err = %error, "Cannot discover the served version");
        }
        self.kind()
    }

    /// The version that was found, or else the best.
    pub(crate) fn kind(&self) -> Kind {
        self.found.lock().unwrap_or(self.versions[0])
    }

    /// Notes that the version in use is not served.
    pub(crate) fn forget(&self) {
        *self.found.lock() = None;
    }
}
