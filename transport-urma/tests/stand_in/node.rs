//! Transports that one thread drives by hand.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use weftlink_transport::{
    Backend, Error, Event, HEADER_BYTES, LinkId, Post, Result, SendOptions, Token, Transport,
};
use weftlink_transport_urma::Urma;

use crate::host;

/// A transport, and all that it has reported.
pub(crate) struct Node {
    pub(crate) transport: Box<dyn Transport>,
    pub(crate) accepted: Vec<LinkId>,
    /// The number in each message.
    pub(crate) received: Vec<u32>,
    pub(crate) notified: Vec<u32>,
    pub(crate) completed: HashMap<Token, Result<()>>,
    pub(crate) closed: HashMap<LinkId, Error>,
}

/// Every byte of a message follows from its number.
fn payload(number: u32) -> Vec<u8> {
    vec![number as u8; number as usize * 37 % 1000]
}

impl Node {
    pub(crate) fn open() -> Self {
        Self::new(Urma.open_preferred(&host::options()).unwrap())
    }

    pub(crate) fn new(transport: Box<dyn Transport>) -> Self {
        let (accepted, received, notified, completed, closed) = Default::default();
        Self { transport, accepted, received, notified, completed, closed }
    }

    pub(crate) fn poll(&mut self) {
        self.transport.maintain();
        while let Some(event) = self.transport.poll() {
            match event {
                Event::Message { header, payload: found, .. } => {
                    let number = u32::from_le_bytes(*header.first_chunk().unwrap());
                    assert_eq!(found, payload(number));
                    self.received.push(number);
                }
                Event::Completed { token, result } => {
                    assert!(self.completed.insert(token, result).is_none());
                }
                Event::Notified { value, .. } => self.notified.push(value),
                Event::Accepted { link } => self.accepted.push(link),
                Event::Closed { link, cause } => assert!(self.closed.insert(link, cause).is_none()),
                other => panic!("{other:?}"),
            }
        }
    }

    /// Returns whether there was room.
    pub(crate) fn send(&mut self, link: LinkId, number: u32) -> Result<bool> {
        let mut header = [0; HEADER_BYTES];
        header[..4].copy_from_slice(&number.to_le_bytes());
        let post = self.transport.send(link, &header, &payload(number), SendOptions::default());
        Ok(post? == Post::Done)
    }

    /// Returns both ends of a new link, which has carried a message.
    pub(crate) fn link_to(&mut self, other: &mut Self) -> (LinkId, LinkId) {
        let link = self.transport.connect(other.transport.address()).unwrap();
        self.stream(link, other, 1);
        (link, other.accepted.pop().unwrap())
    }

    /// Sends this many messages, and checks that each arrives once and in order.
    pub(crate) fn stream(&mut self, link: LinkId, other: &mut Self, count: u32) {
        let mut sent = 0;
        until("messages to arrive", || {
            while sent < count && self.send(link, sent).unwrap() {
                sent += 1;
            }
            self.poll();
            other.poll();
            other.received.len() >= count as usize && self.transport.is_drained(link)
        });
        other.poll();
        assert_eq!(std::mem::take(&mut other.received), Vec::from_iter(0..count));
    }

    /// Waits for the link to close, disconnects it, and returns the cause.
    pub(crate) fn await_close(&mut self, link: LinkId) -> Error {
        until("a link to close", || {
            self.poll();
            self.closed.contains_key(&link)
        });
        self.transport.disconnect(link);
        self.closed.remove(&link).unwrap()
    }
}

pub(crate) fn until(awaited: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting for {awaited}");
        std::thread::yield_now();
    }
}

/// How messages name a peer in this process: by its device's EID.
pub(crate) fn own_name() -> String {
    let description = Urma.devices(&host::options()).unwrap().remove(0).description;
    let eid = description.split(' ').skip_while(|&word| word != "EID").nth(1).unwrap();
    format!("EID {eid} on 127.0.0.1")
}

#[track_caller]
pub(crate) fn assert_says(error: &Error, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(error.to_string().contains(part), "{part:?}: {error}"));
}
