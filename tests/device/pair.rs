//! Two endpoints that one thread drives, and memory of any kind to lend them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weftlink::{DeviceBuffer, Gpu};
use weftlink_bootstrap::Secret;
use weftlink_engine::{
    Domain, Endpoint, Envelope, Outcome, PeerId, RawBuffer, Result, Selector, Ticket,
};
use weftlink_transport::{Backend, Options};

use crate::buffer::noise;

const GUARD: usize = 67;
pub(crate) const SENDER: usize = 0;
pub(crate) const RECEIVER: usize = 1;

/// Bytes at an odd address, between two guards of zeros.
pub(crate) enum Memory {
    Host(Vec<u8>),
    Device(DeviceBuffer<u8>),
}

impl Memory {
    pub(crate) fn new(gpu: Option<Gpu>, bytes: &[u8]) -> Self {
        let all = [&[0; GUARD], bytes, &[0; GUARD]].concat();
        match gpu {
            None => Self::Host(all),
            Some(gpu) => Self::Device(DeviceBuffer::from_slice(gpu, &all).unwrap()),
        }
    }

    pub(crate) fn bytes(&mut self) -> *mut [u8] {
        let (start, len) = match self {
            Self::Host(all) => (all.as_mut_ptr(), all.len()),
            Self::Device(all) => (all.as_mut_ptr(), all.len()),
        };
        std::ptr::slice_from_raw_parts_mut(start.wrapping_add(GUARD), len - 2 * GUARD)
    }

    pub(crate) fn detected(&mut self) -> RawBuffer {
        RawBuffer::detect(self.bytes()).unwrap()
    }

    pub(crate) fn read(&self) -> Vec<u8> {
        let all = match self {
            Self::Host(all) => all.clone(),
            Self::Device(all) => all.to_vec().unwrap(),
        };
        let end = all.len() - GUARD;
        assert!(all[..GUARD] == [0; GUARD] && all[end..] == [0; GUARD], "a guard was written");
        all[GUARD..end].to_vec()
    }
}

pub(crate) fn open(backend: Arc<dyn Backend>, options: &Options) -> Endpoint {
    let secret = Secret::new("the secret of these tests").unwrap();
    Domain::new(&[backend], None, secret).unwrap().open(options).unwrap()
}

/// Repeats `step` until it gives a value.
#[track_caller]
pub(crate) fn eventually<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = step() {
            return value;
        }
        assert!(Instant::now() < deadline, "it did not happen within a minute");
    }
}

/// The tests declare their memory first, or let every operation end before they free any.
pub(crate) struct Pair {
    pub(crate) ends: [Endpoint; 2],
    /// What each end calls the other.
    pub(crate) peers: [PeerId; 2],
    passed: u64,
}

impl Pair {
    pub(crate) fn new(backends: [Arc<dyn Backend>; 2], settings: &[(&str, &str)]) -> Self {
        let mut ends = backends.map(|backend| {
            let mut options = crate::fabric::options();
            settings.iter().for_each(|(name, value)| options.settings.set(name, value));
            open(backend, &options)
        });
        let peers = [0, 1].map(|end| {
            let address = ends[1 - end].address().clone();
            ends[end].add_peer(address, None)
        });
        let mut pair = Self { ends, peers, passed: 0 };
        pair.pass([None; 2], 1);
        pair
    }

    pub(crate) fn send(&mut self, data: RawBuffer) -> Result<Ticket> {
        // SAFETY: see the type's comment.
        unsafe {
            self.ends[SENDER].post_send_from(self.peers[SENDER], Envelope::default(), data, false)
        }
    }

    pub(crate) fn receive(&mut self, buffer: RawBuffer) -> Result<Ticket> {
        let selector = Selector { peer: Some(self.peers[RECEIVER]), context: 0, tag: None };
        // SAFETY: see the type's comment.
        unsafe { self.ends[RECEIVER].post_receive_into(selector, buffer) }
    }

    #[track_caller]
    pub(crate) fn drive_until<T>(&mut self, mut step: impl FnMut(&mut Self) -> Option<T>) -> T {
        eventually(|| {
            self.ends.iter_mut().for_each(|end| _ = end.progress());
            step(self)
        })
    }

    #[track_caller]
    pub(crate) fn finish(&mut self, end: usize, ticket: Ticket) -> Result<Outcome> {
        self.drive_until(|pair| pair.ends[end].take(ticket))
    }

    /// Returns the message's length.
    #[track_caller]
    pub(crate) fn transfer(&mut self, data: RawBuffer, buffer: RawBuffer) -> usize {
        let (receive, send) = (self.receive(buffer).unwrap(), self.send(data).unwrap());
        self.finish(SENDER, send).unwrap();
        self.finish(RECEIVER, receive).unwrap().len
    }

    /// Passes a message between new buffers in these places, and checks it.
    #[track_caller]
    pub(crate) fn pass(&mut self, [from, to]: [Option<Gpu>; 2], len: usize) {
        let bytes = noise(self.passed, len);
        self.passed += 1;
        let (mut data, mut buffer) = (Memory::new(from, &bytes), Memory::new(to, &vec![0; len]));
        assert_eq!(self.transfer(data.detected(), buffer.detected()), len);
        assert!(buffer.read() == bytes, "{len} bytes from {from:?} to {to:?} are wrong");
    }
}
