//! The transport on which an endpoint talks to itself, so that no protocol has a case for that.

use std::collections::VecDeque;

use weftlink_transport::{
    Attributes, Capabilities, CostLine, Event, Header, LinkId, Post, Result, SendOptions, Transport,
};

pub(super) const LINK: LinkId = LinkId(0);
const MAX_QUEUED: usize = 16;

/// Its one link delivers what is sent on it.
pub(super) struct Loopback {
    attributes: Attributes,
    queued: VecDeque<(Header, Vec<u8>)>,
    lent: (Header, Vec<u8>),
    spare: Vec<Vec<u8>>,
}

impl Loopback {
    pub(super) fn new() -> Self {
        let mut attributes =
            Attributes::new(16 << 10, CostLine { fixed_ns: 50.0, bytes_per_ns: 20.0 });
        attributes.capabilities = Capabilities::ORDERED;
        Self { attributes, queued: VecDeque::new(), lent: Default::default(), spare: Vec::new() }
    }
}

// SAFETY: it touches only its own memory.
unsafe impl Transport for Loopback {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn address(&self) -> &[u8] {
        &[]
    }

    fn reaches(&self, _: &[u8]) -> bool {
        false
    }

    fn connect(&mut self, _: &[u8]) -> Result<LinkId> {
        Ok(LINK)
    }

    fn is_drained(&mut self, _: LinkId) -> bool {
        true
    }

    fn disconnect(&mut self, _: LinkId) {
        self.queued.clear();
    }

    fn send(&mut self, _: LinkId, header: &Header, payload: &[u8], _: SendOptions) -> Result<Post> {
        if self.queued.len() == MAX_QUEUED {
            return Ok(Post::Busy);
        }
        let mut bytes = self.spare.pop().unwrap_or_default();
        bytes.clear();
        bytes.extend_from_slice(payload);
        self.queued.push_back((*header, bytes));
        Ok(Post::Done)
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        let (_, used) = std::mem::replace(&mut self.lent, self.queued.pop_front()?);
        self.spare.push(used);
        Some(Event::Message { link: LINK, header: &self.lent.0, payload: &self.lent.1 })
    }

    fn maintain(&mut self) -> bool {
        !self.queued.is_empty()
    }

    fn arm(&mut self) -> bool {
        self.queued.is_empty()
    }
}
