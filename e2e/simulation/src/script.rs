//! A stretch of history that is written out move by move: a whole case, or the opening of a random history.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    driver::{Call, Fate},
    history::{Deed, History, REST, RETRY},
    network::Message,
};

/// No request fails in a script, and the watches deliver only while the controllers have a move.
#[derive(Clone, Copy)]
pub enum Move {
    Do(Deed),
    /// The work goes on until the next call, which has this fate. Its reply stays on its way.
    Call(Fate),
    /// The same, and then the work goes on until it rests. If a reply is on its way, there is no further call.
    Reconcile(Fate),
    /// The work goes on until such a request or call has been sent.
    Until(fn(&Message) -> bool),
    /// The work goes on for so many seconds, and each call has this fate. Kubernetes acts too.
    Wait(u64, Fate),
    /// From now on the watches deliver nothing.
    StallWatches,
}

pub struct Script<'a> {
    history: &'a History,
    are_watches_stalled: bool,
    /// The name of the first volume that was asked for. The calls for any other succeed at once.
    volume: Option<String>,
    /// The calls that have been served.
    pub calls: Vec<String>,
}

impl<'a> Script<'a> {
    pub fn new(history: &'a History) -> Self {
        Self { history, are_watches_stalled: false, volume: None, calls: Vec::new() }
    }

    pub async fn play(&mut self, moves: &[Move]) {
        let faults = std::mem::take(&mut self.history.world.lock().faults);
        for next in moves {
            match *next {
                Move::Do(deed) => self.history.world.lock().act(deed),
                Move::StallWatches => self.are_watches_stalled = true,
                Move::Call(fate) => self.call(fate).await,
                Move::Reconcile(fate) => {
                    if self.find(|_, message| matches!(message, Message::Reply(..))).is_none() {
                        self.call(fate).await;
                    }
                    self.work(REST, |_, _| false).await;
                }
                Move::Until(is_awaited) => drop(self.work(RETRY, |_, message| is_awaited(message)).await),
                Move::Wait(seconds, fate) => self.wait(Duration::from_secs(seconds), fate).await,
            }
        }
        let world = &mut *self.history.world.lock();
        for index in 0..world.network.watches.len() {
            world.network.watches[index].lags = world.chance(faults.watches);
        }
        world.faults = faults;
    }

    async fn call(&mut self, fate: Fate) {
        if let Some(index) = self.work(RETRY, Self::is_scripted).await {
            self.advance(index, fate);
        }
    }

    async fn wait(&mut self, duration: Duration, fate: Fate) {
        let end = Instant::now() + duration;
        while Instant::now() < end && !self.history.has_failed() {
            self.history.run_other_controllers();
            if let Some(index) = self.work(REST, Self::is_scripted).await {
                self.advance(index, fate);
            }
        }
    }

    /// Serves all but the scripted calls, until something `is_awaited` or nothing has come for `patience`.
    async fn work(&mut self, patience: Duration, is_awaited: impl Fn(&Self, &Message) -> bool) -> Option<usize> {
        let mut deadline = Instant::now() + patience;
        while Instant::now() < deadline && !self.history.has_failed() {
            for open in &mut self.history.world.lock().network.watches {
                open.lags = self.are_watches_stalled;
            }
            self.history.run_controllers().await;
            if let Some(index) = self.find(&is_awaited) {
                return Some(index);
            }
            if let Some(index) = self.find(|script, message| !script.is_scripted(message)) {
                self.advance(index, Fate::Succeeds);
                deadline = Instant::now() + patience;
            } else {
                self.history.wait_for_activity(deadline - Instant::now()).await;
            }
        }
        None
    }

    fn is_scripted(&self, message: &Message) -> bool {
        match message {
            Message::Call(Call::CreateVolume(request), _) => self.volume.as_ref().is_none_or(|it| *it == request.name),
            Message::Call(Call::DeleteVolume(_) | Call::ListVolumes(_), _) => false,
            other => matches!(other, Message::Call(..)),
        }
    }

    fn find(&self, fits: impl Fn(&Self, &Message) -> bool) -> Option<usize> {
        self.history.world.lock().network.waiting.iter().position(|exchange| fits(self, &exchange.message))
    }

    fn advance(&mut self, index: usize, fate: Fate) {
        let world = &mut *self.history.world.lock();
        if let Message::Call(call, _) = &world.network.waiting[index].message {
            self.calls.push(call.name().into());
            if let Call::CreateVolume(request) = call {
                self.volume.get_or_insert_with(|| request.name.clone());
            }
        }
        world.advance_exchange(index, Some(fate));
    }
}
