//! A CSI driver whose volumes are folders. Tests script its faults and read what it received.

mod controller;
mod node;
mod server;
mod storage;

use std::{
    any::Any,
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use outrigger_proto::Rpc;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio_util::sync::DropGuard;
use tonic::{Code, Status};

pub use self::storage::{ControllerRpc, NodeRpc, PluginService, Storage};
use crate::wait;

/// What to do with one call.
pub enum Act<R: Rpc> {
    Serve,
    Fail(Code, String),
    /// Does the work, and still answers with an error.
    ServeThenFail(Code),
    /// Does the work, and never answers.
    LoseReply,
    /// Waits for [`Driver::release`], and then serves.
    Hold,
    Delay(Duration),
    Alter(fn(&mut R::Reply)),
}

impl<R: Rpc> Act<R> {
    pub fn fail(code: Code) -> Self {
        Self::Fail(code, "scripted failure".into())
    }
}

type Script<R> = Box<dyn FnMut(&R) -> Act<R> + Send>;

/// A call that the driver answers.
pub trait Call: Rpc {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status>;
}

/// A call's path, when it came, the caller's process ID, and the request.
type Received = (&'static str, SystemTime, u32, Vec<u8>);

struct State {
    storage: Mutex<Storage>,
    scripts: Mutex<HashMap<&'static str, Box<dyn Any + Send>>>,
    received: Mutex<Vec<Received>>,
    /// The calls in flight, and the most that there have been.
    load: Mutex<(usize, usize)>,
    releases: watch::Sender<()>,
}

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

    /// Ends all scripts, and lets the held calls go on.
    pub fn release(&self) {
        self.state.scripts.lock().clear();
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

struct InFlight<'a>(&'a State);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.load.lock().0 -= 1;
    }
}

impl State {
    async fn answer<R: Call>(&self, request: R, caller: u32) -> Result<R::Reply, Status> {
        let mut releases = self.releases.subscribe();
        let act = self
            .scripts
            .lock()
            .get_mut(R::PATH)
            .and_then(|script| script.downcast_mut::<Script<R>>())
            .map(|script| script(&request));
        self.received.lock().push((R::PATH, SystemTime::now(), caller, request.encode_to_vec()));
        let _in_flight = {
            let (now, most) = &mut *self.load.lock();
            *now += 1;
            *most = (*now).max(*most);
            InFlight(self)
        };
        let act = act.unwrap_or(Act::Serve);
        match &act {
            Act::Fail(code, message) => return Err(Status::new(*code, message)),
            Act::Hold => drop(releases.changed().await),
            Act::Delay(delay) => tokio::time::sleep(*delay).await,
            _ => {}
        }
        let mut reply = {
            let mut storage = self.storage.lock();
            if storage.is_shared {
                storage.catch_up()?;
            }
            request.serve(&mut storage)?
        };
        match act {
            Act::ServeThenFail(code) => return Err(Status::new(code, "scripted failure")),
            Act::LoseReply => std::future::pending().await,
            Act::Alter(change) => change(&mut reply),
            _ => {}
        }
        Ok(reply)
    }
}
