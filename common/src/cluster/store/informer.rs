//! Says which objects to list and watch, and makes the stores that share those requests.

use std::{
    marker::PhantomData,
    sync::{Arc, OnceLock},
};

use super::{cache::Cache, feed::Feed, reading::Store, table::Record};
use crate::cluster::{
    Kind, Object,
    api::{Consistency, Selector, ServedVersion},
};

/// One list and watch of the objects `O`, for any number of stores.
pub struct Informer<O> {
    versions: Vec<Kind>,
    selector: Selector,
    first_list: Consistency,
    /// Made from the fields above for the first store.
    feed: OnceLock<Arc<Feed>>,
    /// All stores decode one type, because it chooses the form in which the objects are asked for.
    object: PhantomData<fn() -> O>,
}

impl<O: Object> Informer<O> {
    /// Covers all objects of the kind.
    pub fn all() -> Self {
        Self::selecting(Selector::default())
    }

    /// Covers only the objects that `selector` matches.
    pub fn selecting(selector: Selector) -> Self {
        let first_list = Consistency::MostRecent;
        Self { versions: vec![O::KIND], selector, first_list, feed: OnceLock::new(), object: PhantomData }
    }

    /// Takes the first list from the API server's cache, which is cheaper for a large kind and may be of any age.
    #[must_use]
    pub fn starting_from_cache(self) -> Self {
        Self { first_list: Consistency::Any, feed: OnceLock::new(), ..self }
    }

    /// Reads the kind at the first of `versions` that is served, and moves on when that one no longer is.
    #[must_use]
    pub fn served_as(self, versions: &[Kind]) -> Self {
        Self { versions: versions.into(), feed: OnceLock::new(), ..self }
    }

    /// A store of what `reduce` keeps of each object, which may be nothing. [`Store::run_informer`] fills it.
    pub fn subscribe<R: Record>(&self, reduce: impl Fn(O) -> Option<R> + Send + Sync + 'static) -> Store<R> {
        let feed = self.feed.get_or_init(|| {
            let version = ServedVersion::among(&self.versions);
            Arc::new(Feed::new(version, O::ACCEPT, self.selector.clone(), self.first_list))
        });
        Store { feed: feed.clone(), cache: Arc::new(Cache::new(reduce)) }
    }
}

impl<R: Record> Store<R> {
    /// A store of all objects of a kind, with an informer of its own.
    pub fn new<O: Object>(reduce: impl Fn(O) -> Option<R> + Send + Sync + 'static) -> Self {
        Informer::all().subscribe(reduce)
    }
}
