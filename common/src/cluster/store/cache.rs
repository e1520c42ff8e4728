//! One store's own part: its reducer, its table, and the listener that is told of the changes.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    progress::Progress,
    subscriber::{Replacement, Subscriber},
    table::{Change, Content, Observation, Record, Table},
};
use crate::cluster::{
    Object, ResourceVersion,
    api::{ApiError, Encoded, Event, EventType},
};

type Reducer<R> = Box<dyn Fn(&Encoded) -> Result<Observation<R>, ApiError> + Send + Sync>;
type Listener<R> = Arc<dyn Fn(&Change<R>) + Send + Sync>;

pub struct Cache<R> {
    reduce: Reducer<R>,
    pub table: Mutex<Table<R>>,
    pub listener: Mutex<Option<Listener<R>>>,
    pub progress: watch::Sender<Progress>,
    /// Changes when a list succeeds after a failure, or the last object that did not decode is fixed or deleted.
    pub recovered: watch::Sender<()>,
}

impl<R: Record> Cache<R> {
    pub fn new<O: Object>(reduce: impl Fn(O) -> Option<R> + Send + Sync + 'static) -> Self {
        let reduce = move |encoded: &Encoded| {
            let object: O = encoded.object()?;
            let meta = object.meta();
            let (key, version) = (meta.key(), meta.resource_version);
            let content = reduce(object).map_or(Content::Nothing, Content::Record);
            Ok(Observation { key, version, content })
        };
        Self {
            reduce: Box::new(reduce),
            table: Mutex::new(Table::new(|_| Vec::new())),
            listener: Mutex::default(),
            progress: watch::Sender::default(),
            recovered: watch::Sender::default(),
        }
    }

    /// Reduces an object. It fails only if not even the name and version decode.
    pub fn observe(&self, object: &Encoded) -> Result<Observation<R>, ApiError> {
        (self.reduce)(object).or_else(|error| {
            let (key, version) = object.identity()?;
            Ok(Observation { key, version, content: Content::Undecodable(error.to_string()) })
        })
    }

    /// Edits the table, and then tells the listener, which may read the store.
    pub fn change<C: IntoIterator<Item = Change<R>>>(&self, edit: impl FnOnce(&mut Table<R>) -> C) {
        let mut table = self.table.lock();
        let had_undecodable = table.first_undecodable().is_some();
        let changes = edit(&mut table);
        if had_undecodable && table.first_undecodable().is_none() {
            self.recovered.send_replace(());
        }
        drop(table);
        let listener = self.listener.lock().clone();
        if let Some(listener) = listener {
            changes.into_iter().for_each(|change| listener(&change));
        }
    }
}

impl<R: Record> Subscriber for Cache<R> {
    fn begin_list(&self) {
        self.table.lock().begin_list();
    }

    fn apply_list_item(&self, object: &Encoded) -> Result<(), ApiError> {
        let observation = self.observe(object)?;
        self.change(|table| table.apply_list_item(observation));
        Ok(())
    }

    fn end_list(&self, version: ResourceVersion) {
        self.change(|table| table.end_list(version));
    }

    fn apply_event(&self, event: &Event) -> Result<(), ApiError> {
        match event.r#type {
            EventType::Added | EventType::Modified => {
                let observation = self.observe(&event.object())?;
                self.change(|table| table.apply_event(observation));
            }
            EventType::Deleted => {
                let (key, version) = event.object().identity()?;
                self.change(|table| table.apply_deletion(key, version));
            }
            EventType::Bookmark | EventType::Error => {
                let (_, version) = event.object().identity()?;
                self.table.lock().advance(version);
            }
        }
        Ok(())
    }

    fn begin_replacement(&self) -> Box<dyn Replacement + '_> {
        Box::new(Reduced { cache: self, objects: Vec::new() })
    }

    fn position(&self) -> ResourceVersion {
        self.table.lock().position()
    }

    fn complete(&self) -> ResourceVersion {
        self.table.lock().complete()
    }

    fn newest_seen(&self) -> ResourceVersion {
        self.table.lock().newest_seen()
    }

    fn report(&self, update: &dyn Fn(&mut Progress)) {
        let had_failed = self.progress.borrow().failure.is_some();
        self.progress.send_modify(update);
        if had_failed && self.progress.borrow().failure.is_none() {
            self.recovered.send_replace(());
        }
    }

    fn drop_listener(&self) {
        self.listener.lock().take();
    }
}

struct Reduced<'a, R> {
    cache: &'a Cache<R>,
    objects: Vec<Result<Observation<R>, ApiError>>,
}

impl<R: Record> Replacement for Reduced<'_, R> {
    fn add(&mut self, object: &Encoded) {
        self.objects.push(self.cache.observe(object));
    }

    fn apply(self: Box<Self>, version: ResourceVersion) -> Result<(), ApiError> {
        let objects = self.objects.into_iter().collect::<Result<_, _>>()?;
        self.cache.change(|table| table.replace(objects, version));
        Ok(())
    }
}
