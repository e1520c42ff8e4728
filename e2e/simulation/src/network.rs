//! Holds each request, call and reply until the history lets it go on, and decides what goes wrong with it.

use std::{
    collections::BTreeSet,
    future::{pending, ready},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use outrigger_common::driver::in_memory;
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use crate::{
    api::{self, Kind, Request, Response, Verb, Watch},
    driver::{self, Answer, Call, Fate},
    endings::Ending,
    process::Program,
    world::{Observation, Shared, World},
};

/// What can go wrong in one history. The default is nothing.
#[derive(Clone, Default)]
pub struct Faults {
    /// Out of a hundred: how many requests fail, how many calls fail, and how many watches lag.
    pub requests: u8,
    pub calls: u8,
    pub watches: u8,
    /// Out of a hundred: how many new PVs admission refuses.
    pub new_volumes: u8,
    /// What can befall a call.
    pub fates: Vec<Fate>,
    /// How many changes the API server's cache can be behind.
    pub cache_lag: usize,
    /// Lists come in pages of one object, so that no probe shows a whole kind.
    pub has_small_pages: bool,
}

/// The connections of one process. A crashed process still has tasks, but nothing that they send arrives.
#[derive(Clone, Copy, PartialEq)]
pub struct Link {
    program: Program,
    number: u32,
}

/// A request or a call that has not been answered yet.
pub struct Exchange {
    pub program: Program,
    pub message: Message,
    sent: Instant,
}

pub enum Message {
    Request(Request, oneshot::Sender<Response>),
    Call(Call, oneshot::Sender<Answer>),
    /// With the position at which it was made.
    Reply(usize, Box<dyn FnOnce(&mut World) + Send>),
}

pub struct OpenWatch {
    program: Program,
    pub watch: Watch,
    /// It delivers only when the history says so.
    pub lags: bool,
}

#[derive(Default)]
pub struct Network {
    /// Oldest first.
    pub waiting: Vec<Exchange>,
    pub watches: Vec<OpenWatch>,
    /// Notified when a controller has sent something, or has exited.
    pub activity: Arc<Notify>,
    /// The kinds whose next watch by a program is refused. That stands for the time in which the API server was down.
    refused_watches: BTreeSet<(Program, Kind)>,
    links: u32,
}

impl Network {
    pub fn link(&mut self, program: Program) -> Link {
        self.links += 1;
        Link { program, number: self.links }
    }

    /// Whether something has waited for so long that it must go on, or else its sender would give up.
    pub fn is_overdue(&self) -> bool {
        self.waiting.first().is_some_and(|exchange| exchange.sent.elapsed() > Duration::from_secs(1))
    }

    fn hold(&mut self, program: Program, message: Message) {
        self.waiting.push(Exchange { program, message, sent: Instant::now() });
        self.activity.notify_one();
    }
}

impl Link {
    pub fn api_server(self, shared: &Shared) -> kube::Client {
        let shared = shared.clone();
        let serve = move |request: http::Request<kube::client::Body>| {
            let shared = shared.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect_bytes().await?;
                let (reply, replied) = oneshot::channel();
                shared.lock().receive_request(self, &head, &body, reply);
                Ok::<_, tower::BoxError>(replied.await?)
            }
        };
        kube::Client::new(tower::service_fn(serve), api::NAMESPACE)
    }

    pub fn driver(self, shared: &Shared) -> in_memory::Driver {
        let shared = shared.clone();
        Arc::new(move |path, request| shared.lock().receive_call(self, path, request))
    }
}

impl World {
    fn is_connected(&self, link: Link) -> bool {
        self.processes.get(&link.program).is_some_and(|process| process.link == link)
    }

    /// Events, reviews and the opening of a watch are served at once, because nothing depends on their order.
    fn receive_request(
        &mut self,
        link: Link,
        head: &http::request::Parts,
        body: &[u8],
        reply: oneshot::Sender<Response>,
    ) {
        if !self.is_connected(link) {
            return;
        }
        let program = link.program;
        let response = match Request::parse(head, body) {
            Some(request) if request.verb == Verb::Watch => {
                if self.network.refused_watches.remove(&(program, request.kind)) {
                    return;
                }
                let (watch, response) = Watch::open(&self.store, request);
                let lags = self.chance(self.faults.watches);
                self.network.watches.push(OpenWatch { program, watch, lags });
                self.network.activity.notify_one();
                Some(response)
            }
            Some(request) => return self.network.hold(program, Message::Request(request, reply)),
            None => api::serve_unstored(head.uri.path()),
        };
        if head.uri.path().contains("/events") {
            let event: Value = serde_json::from_slice(body).unwrap();
            let message = event["message"].as_str().unwrap_or_default();
            self.tell(|| format!("{program:?} reports: {message}"));
            self.observe(program, Observation::Reported(message));
        }
        match response {
            Some(response) => drop(reply.send(response)),
            None => self.violate(format!("{} {} is not simulated", head.method, head.uri)),
        }
    }

    fn receive_call(&mut self, link: Link, path: &str, request: &[u8]) -> in_memory::Answer {
        if !self.is_connected(link) {
            return pending().boxed();
        }
        if let Some(description) = driver::describe(&self.storage, path) {
            return ready(Ok(description)).boxed();
        }
        let call = Call::decode(path, request).unwrap_or_else(|| panic!("{path} is not simulated"));
        self.tell(|| format!("{:?} calls {call:?}", link.program));
        self.observe(link.program, Observation::Sent(&call));
        let (answer, answered) = oneshot::channel();
        self.network.hold(link.program, Message::Call(call, answer));
        async {
            let Ok(answer) = answered.await else { return pending().await };
            answer
        }
        .boxed()
    }

    /// Takes one waiting exchange a step further: a request or a call is served, or a reply is delivered. The seed
    /// chooses a call's `fate`, unless it is given.
    pub fn advance_exchange(&mut self, index: usize, fate: Option<Fate>) {
        let Exchange { program, message, sent } = self.network.waiting.remove(index);
        let deliver: Box<dyn FnOnce(&mut Self) + Send> = match message {
            Message::Reply(position, deliver) => {
                self.processes.get_mut(&program).unwrap().last_read = position;
                return deliver(self);
            }
            Message::Request(request, reply) => {
                let lag = if request.parameter("resourceVersion") == Some(0) { self.faults.cache_lag } else { 0 };
                let position = self.store.position().saturating_sub(self.random.usize(..=lag));
                let position = position.max(self.store.restored_at);
                let Some(response) = self.serve_request(program, &request, position) else { return };
                if request.verb == Verb::List {
                    let process = self.processes.get_mut(&program).unwrap();
                    process.first_listed.entry(request.kind).or_insert(position);
                }
                Box::new(move |world| {
                    if request.verb == Verb::List && response.status().is_success() {
                        world.note_seen(program, request.kind, position);
                    }
                    drop(reply.send(response));
                })
            }
            Message::Call(call, sender) => {
                let fate = fate.unwrap_or_else(|| self.fate()).honest_for(&call);
                let answer = self.serve_call(program, &call, fate);
                Box::new(move |world| {
                    if sender.send(answer).is_ok() {
                        world.observe(program, Observation::Answered(&call, fate));
                    }
                })
            }
        };
        let message = Message::Reply(self.store.position(), deliver);
        self.network.waiting.insert(index, Exchange { program, message, sent });
    }

    /// Serves one waiting exchange, and delivers its reply.
    pub fn finish_exchange(&mut self, index: usize) {
        let waiting = self.network.waiting.len();
        while self.network.waiting.len() == waiting {
            self.advance_exchange(index, None);
        }
    }

    pub fn fate(&mut self) -> Fate {
        let fault = if self.chance(self.faults.calls) { self.random.choice(&self.faults.fates) } else { None };
        fault.copied().unwrap_or(Fate::Succeeds)
    }

    /// Ends a process's watches. Each request or call that it has sent is served with no reply, or is lost.
    pub fn disconnect(&mut self, program: Program) {
        self.network.watches.retain(|open| open.program != program);
        let sent: Vec<_> = self.network.waiting.extract_if(.., |exchange| exchange.program == program).collect();
        for exchange in sent {
            match exchange.message {
                _ if self.random.bool() => {}
                Message::Request(request, _) if request.is_write() => {
                    self.tell(|| format!("{program:?}: {request}: served too late"));
                    self.carry_out(program, &request, self.store.position());
                }
                Message::Call(call, _) => drop(self.serve_call(program, &call, Fate::LosesReply)),
                Message::Request(..) | Message::Reply(..) => {}
            }
        }
    }

    /// Restores etcd. The API server restarts for that, so every request and every watch breaks.
    pub fn restore(&mut self, position: usize, bumps_version: bool) {
        self.tell(|| format!("ETCD IS RESTORED, {} a bump", if bumps_version { "with" } else { "without" }));
        self.store.restore(position, bumps_version);
        self.network.watches.clear();
        for (program, process) in &self.processes {
            self.network.refused_watches.extend(process.first_listed.keys().map(|kind| (*program, *kind)));
        }
        self.network.waiting.retain(|exchange| !matches!(exchange.message, Message::Request(..)));
    }

    /// Lets each watch that does not lag deliver all that it owes.
    pub fn advance_prompt_watches(&mut self) {
        self.network.watches.retain(|open| !open.watch.has_ended());
        for index in 0..self.network.watches.len() {
            if !self.network.watches[index].lags {
                self.advance_watch(index, self.store.position());
            }
        }
    }

    pub fn advance_watch(&mut self, index: usize, position: usize) {
        let open = &mut self.network.watches[index];
        let program = open.program;
        let kind = open.watch.request.kind;
        if open.watch.advance(&self.store, position) > 0 && open.lags {
            let version = self.store.log[position].version;
            self.tell(|| format!("{program:?} sees {kind:?} up to version {version}"));
        }
        self.note_seen(program, kind, position);
    }

    fn note_seen(&mut self, program: Program, kind: Kind, position: usize) {
        let process = self.processes.get_mut(&program).unwrap();
        let seen = process.seen.entry(kind).or_default();
        *seen = position.max(*seen);
    }

    /// None if the request or its reply is lost.
    fn serve_request(&mut self, program: Program, request: &Request, position: usize) -> Option<Response> {
        let is_new_volume = request.verb == Verb::Create && request.kind == Kind::Volume;
        let response = match self.chance(self.faults.requests).then(|| self.random.u8(..8)) {
            None if is_new_volume && self.chance(self.faults.new_volumes) => {
                Some(api::failure(self.pick(&[403, 422, 422]), request))
            }
            None => Some(self.carry_out(program, request, position)),
            Some(0) => None,
            Some(1 | 2) => {
                self.carry_out(program, request, position);
                None
            }
            // A backup tool's write comes first, and makes a conflict.
            Some(3..6) if request.is_write() => {
                let patch = json!({"metadata": {"labels": {"backup": self.store.version().to_string()}}});
                self.act(|world| world.store.merge(request.kind, &request.name, &patch));
                Some(self.carry_out(program, request, position))
            }
            Some(_) => Some(api::failure(500, request)),
        };
        let code = response.as_ref().map(|response| response.status().as_u16());
        let version = self.store.version();
        self.tell(|| {
            format!("{program:?}: {request}: {} at version {version}", code.map_or("lost".into(), |it| it.to_string()))
        });
        if code == Some(409) {
            self.reach(Ending::Conflict);
        }
        self.observe(program, Observation::Requested(request, code));
        response
    }

    fn carry_out(&mut self, program: Program, request: &Request, position: usize) -> Response {
        let before = self.store.position();
        let page_size = if self.faults.has_small_pages { 1 } else { usize::MAX };
        let response = api::serve(&mut self.store, request, position, page_size);
        if let Some(object) = self.store.log.get(before + 1).and_then(|change| change.object.clone()) {
            self.observe(program, Observation::Wrote(&object));
        }
        response
    }

    fn serve_call(&mut self, program: Program, call: &Call, fate: Fate) -> Answer {
        self.tell(|| format!("the driver serves {}: {fate:?}", call.name()));
        self.observe(program, Observation::Serving(call, fate));
        driver::serve(self, call, fate)
    }
}
