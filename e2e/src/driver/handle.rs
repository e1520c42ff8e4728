//! The driver as a scenario sees it: started, stopped, scripted and asked what it received.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio_util::sync::DropGuard;

use super::{
    Act, Call, RawReply, Storage,
    script::Script,
    server,
    state::{Received, State},
};
use crate::wait;

pub struct Driver {
    pub socket: PathBuf,
    state: Arc<State>,
    server: Mutex<Option<DropGuard>>,
}

impl Driver {
    pub fn start(name: &str, socket: &Path, volumes: &Path) -> Result<Self> {
        std::fs::create_dir_all(volumes)?;
        let state = State {
            storage: Storage::new(name, volumes).into(),
            scripts: Mutex::default(),
            raw_replies: Mutex::default(),
            received: Mutex::default(),
            load: Mutex::default(),
            releases: watch::Sender::new(()),
        };
        let driver = Self { socket: socket.into(), state: state.into(), server: Mutex::default() };
        driver.listen()?;
        Ok(driver)
    }

    /// Closes the socket and every connection. The storage stays.
    pub fn stop(&self) {
        self.server.lock().take();
        let _ = std::fs::remove_file(&self.socket);
    }

    /// Starts, or restarts on a new socket.
    pub fn listen(&self) -> Result<()> {
        self.stop();
        *self.server.lock() = Some(server::listen(&self.socket, self.state.clone())?);
        Ok(())
    }

    /// Its settings and its volumes.
    pub fn storage(&self) -> MutexGuard<'_, Storage> {
        self.state.storage.lock()
    }

    pub fn script<R: Call>(&self, script: impl FnMut(&R) -> Act<R> + Send + 'static) {
        self.state.scripts.lock().insert(R::PATH, Box::new(Box::new(script) as Script<R>));
    }

    /// Plays `acts` one for each call, and then serves.
    pub fn play<R: Call>(&self, acts: Vec<Act<R>>) {
        let mut acts = acts.into_iter();
        self.script(move |_| acts.next().unwrap_or(Act::Serve));
    }

    /// Serves each such call as usual, and then sends `reply` in place of the real one.
    pub fn replace_replies<R: Call>(&self, reply: RawReply) {
        self.state.raw_replies.lock().insert(R::PATH, reply);
    }

    /// Ends all scripts, and lets the held calls go on.
    pub fn release(&self) {
        self.state.scripts.lock().clear();
        self.state.raw_replies.lock().clear();
        self.state.releases.send_replace(());
    }

    pub fn calls<R: Call>(&self) -> Vec<R> {
        self.state
            .received
            .lock()
            .iter()
            .filter(|(path, ..)| *path == R::PATH)
            .filter_map(|(.., bytes)| R::decode(&**bytes).ok())
            .collect()
    }

    /// Each call's path, when it came, and the caller's process ID.
    pub fn callers(&self) -> Vec<(&'static str, SystemTime, u32)> {
        self.state.received.lock().iter().map(|(path, at, caller, _)| (*path, *at, *caller)).collect()
    }

    /// The calls that named a volume, in words.
    pub fn history(&self, id: &str) -> Vec<String> {
        let describe = |(path, at, caller, _): &Received| {
            format!("{path} by process {caller} at {}", jiff::Timestamp::try_from(*at).unwrap_or_default())
        };
        let received = self.state.received.lock();
        received.iter().filter(|(.., bytes)| String::from_utf8_lossy(bytes).contains(id)).map(describe).collect()
    }

    pub fn count<R: Call>(&self) -> usize {
        self.state.received.lock().iter().filter(|(path, ..)| *path == R::PATH).count()
    }

    /// Waits for the call of this number, from 1, and gives it.
    pub async fn call<R: Call>(&self, number: usize) -> Result<R> {
        wait::find(&format!("call {number} of {}", R::PATH), async || Ok(self.calls().into_iter().nth(number - 1)))
            .await
    }

    pub fn most_in_flight(&self) -> usize {
        self.state.load.lock().1
    }

    pub async fn until_holding(&self, volumes: usize) -> Result<()> {
        wait::until(&format!("the storage to hold {volumes} volumes"), || self.storage().folders() == volumes).await
    }
}
