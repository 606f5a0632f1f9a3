//! A backend with several devices, each a transport of a real backend, whose cables a test can pull.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use weftlink_transport::{
    Access, Attributes, Backend, Device, Error, ErrorKind, Event, Header, Key, LinkId, Local,
    Memory, MemoryKind, Options, Post, RegionId, Remote, RemoteId, Result, SendOptions, Token,
    Transport,
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Condition {
    #[default]
    Up,
    /// Its links close, with whatever was on its way.
    Down,
    /// Nothing arrives, and nothing says so. What was held up comes when the cable is up again.
    Silent,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) condition: Condition,
    /// The bytes of payloads and writes that have left by it.
    pub(crate) sent: usize,
    /// How much may be registered at once.
    pub(crate) lockable: Option<usize>,
    pub(crate) regions: HashMap<RegionId, usize>,
    pub(crate) imports: usize,
    pub(crate) writes: usize,
}

#[derive(Clone)]
pub(crate) struct Cable {
    speed: f64,
    state: Arc<Mutex<State>>,
}

impl Cable {
    /// One that is this many times as fast as the real backend.
    pub(crate) fn new(speed: f64) -> Self {
        Self { speed, state: Arc::default() }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn set(&self, condition: Condition) {
        self.state().condition = condition;
    }
}

pub(crate) struct Cabled(pub(crate) Arc<dyn Backend>, pub(crate) Vec<Cable>);

impl Backend for Cabled {
    fn name(&self) -> &str {
        "cabled"
    }

    fn devices(&self, _: &Options) -> Result<Vec<Device>> {
        Ok((0..self.1.len()).map(|index| Device::new(format!("cable{index}"), "")).collect())
    }

    fn open(&self, device: &Device, _: &Options) -> Result<Box<dyn Transport>> {
        let cable = self.1[device.name["cable".len()..].parse::<usize>().unwrap()].clone();
        let inner = self.0.open_preferred(&crate::fabric::options())?;
        let mut attributes = inner.attributes().clone();
        attributes.message_cost.bytes_per_ns *= cable.speed;
        attributes.one_sided_cost.bytes_per_ns *= cable.speed;
        let (links, cut, unreported, owed) = Default::default();
        Ok(Box::new(CabledTransport { inner, cable, attributes, links, cut, unreported, owed }))
    }
}

struct CabledTransport {
    inner: Box<dyn Transport>,
    cable: Cable,
    attributes: Attributes,
    links: HashSet<LinkId>,
    /// The links that were open while the cable was down.
    cut: HashSet<LinkId>,
    unreported: VecDeque<LinkId>,
    /// Completions that are given even while the cable is silent.
    owed: VecDeque<(Token, Result<()>)>,
}

fn pulled() -> Error {
    Error::new(ErrorKind::Closed, "the cable is pulled")
}

impl CabledTransport {
    /// Takes the completions of a link that was disconnected in silence, which it owes even while
    /// other links are open. Those lose what comes with them, and close after the silence.
    fn collect_completions(&mut self) {
        while let Some(event) = self.inner.poll() {
            let link = match event {
                Event::Completed { token, result } => {
                    self.owed.push_back((token, result));
                    continue;
                }
                Event::Accepted { link } => {
                    self.inner.disconnect(link);
                    continue;
                }
                Event::Message { link, .. }
                | Event::Notified { link, .. }
                | Event::Closed { link, .. } => link,
                _ => continue,
            };
            if self.links.remove(&link) {
                self.cut.insert(link);
                self.unreported.push_back(link);
            }
        }
    }

    fn count(&self, post: Result<Post>, bytes: usize) -> Result<Post> {
        self.cable.state().sent += if matches!(post, Ok(Post::Busy) | Err(_)) { 0 } else { bytes };
        post
    }
}

// SAFETY: only the wrapped transport touches memory, and it sees every call that ends an access.
unsafe impl Transport for CabledTransport {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn address(&self) -> &[u8] {
        self.inner.address()
    }

    fn reaches(&self, address: &[u8]) -> bool {
        self.inner.reaches(address)
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        if self.cable.state().condition == Condition::Down {
            return Err(pulled());
        }
        self.inner.connect(address).inspect(|&link| self.links.extend([link]))
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        self.cut.contains(&link) || self.inner.is_drained(link)
    }

    fn disconnect(&mut self, link: LinkId) {
        self.links.remove(&link);
        self.cut.remove(&link);
        self.unreported.retain(|&other| other != link);
        self.inner.disconnect(link);
        if self.cable.state().condition == Condition::Silent {
            self.collect_completions();
        }
    }

    fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        options: SendOptions,
    ) -> Result<Post> {
        if self.cable.state().condition == Condition::Down && self.links.remove(&link) {
            self.cut.insert(link);
            self.unreported.push_back(link);
        }
        if self.cut.contains(&link) {
            // Accepted, and lost.
            return Ok(Post::Done);
        }
        let post = self.inner.send(link, header, payload, options);
        self.count(post, payload.len())
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        let condition = self.cable.state().condition;
        if condition == Condition::Down {
            self.unreported.extend(&self.links);
            self.cut.extend(self.links.drain());
        }
        if let Some((token, result)) = self.owed.pop_front() {
            return Some(Event::Completed { token, result });
        }
        if condition != Condition::Silent
            && let Some(link) = self.unreported.pop_front()
        {
            return Some(Event::Closed { link, cause: pulled() });
        }
        // A link that has been disconnected still owes its completions.
        if condition == Condition::Silent && !self.links.is_empty() {
            return None;
        }
        let event = self.inner.poll()?;
        match event {
            Event::Accepted { link } => self.links.extend([link]),
            Event::Closed { link, .. } if self.links.remove(&link) => {}
            Event::Message { link, .. }
            | Event::Notified { link, .. }
            | Event::Closed { link, .. }
                if self.cut.contains(&link) =>
            {
                return None;
            }
            _ => {}
        }
        Some(event)
    }

    fn maintain(&mut self) -> bool {
        self.inner.maintain()
    }

    fn remote_access(&self, kind: &MemoryKind<'_>) -> Access {
        self.inner.remote_access(kind)
    }

    unsafe fn register(&mut self, memory: &Memory<'_>, access: Access) -> Result<RegionId> {
        let mut state = self.cable.state();
        if state
            .lockable
            .is_some_and(|most| state.regions.values().sum::<usize>() + memory.len > most)
        {
            return Err(Error::new(ErrorKind::Exhausted, "too little memory can be locked"));
        }
        // SAFETY: the caller's promise.
        let region = unsafe { self.inner.register(memory, access) }?;
        state.regions.insert(region, memory.len);
        Ok(region)
    }

    fn deregister(&mut self, region: RegionId) {
        self.cable.state().regions.remove(&region).unwrap();
        self.inner.deregister(region);
    }

    fn export(&mut self, region: RegionId, link: LinkId) -> Result<Key> {
        self.inner.export(region, link)
    }

    fn import(&mut self, link: LinkId, key: &[u8]) -> Result<Remote> {
        self.inner.import(link, key).inspect(|_| self.cable.state().imports += 1)
    }

    fn release(&mut self, remote: RemoteId) {
        self.cable.state().imports -= 1;
        self.inner.release(remote);
    }

    unsafe fn read(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        token: Token,
    ) -> Result<Post> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.read(local, remote, offset, token) }
    }

    unsafe fn write(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        notify: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        // SAFETY: the caller's promise.
        let post = unsafe { self.inner.write(local, remote, offset, notify, token) };
        self.cable.state().writes += usize::from(post != Ok(Post::Busy));
        self.count(post, local.len)
    }

    fn flush(&mut self, link: LinkId, token: Token) -> Result<Post> {
        self.inner.flush(link, token)
    }
}
