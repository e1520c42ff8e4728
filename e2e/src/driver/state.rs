//! What the driver's server and the scenario share, and how a call is answered from it.

use std::{any::Any, collections::HashMap, time::SystemTime};

use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::Status;

use super::{Act, Call, RawReply, Storage, script::Script};

/// A call's path, when it came, the caller's process ID, and the request.
pub(super) type Received = (&'static str, SystemTime, u32, Vec<u8>);

pub(super) struct State {
    pub storage: Mutex<Storage>,
    pub scripts: Mutex<HashMap<&'static str, Box<dyn Any + Send>>>,
    pub raw_replies: Mutex<HashMap<&'static str, RawReply>>,
    pub received: Mutex<Vec<Received>>,
    /// The calls in flight, and the most that there have been.
    pub load: Mutex<(usize, usize)>,
    pub releases: watch::Sender<()>,
}

struct InFlight<'a>(&'a State);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.load.lock().0 -= 1;
    }
}

impl State {
    pub async fn answer<R: Call>(&self, request: R, caller: u32) -> Result<R::Reply, Status> {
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
        let act = match act.unwrap_or(Act::Serve) {
            Act::Answer(answer) => return answer.await,
            act => act,
        };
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
